"""Where the journal is delivered."""
