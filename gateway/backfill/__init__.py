"""History into the lake, a table and date at a time: `export`, `verify`, and the bars of whole dates."""
