"""An HDB on disk, from its folders down to its compressed blocks. Start at `tables`."""
