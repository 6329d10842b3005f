"""What `tickgate bars` does: a source in, a table of bars out."""
