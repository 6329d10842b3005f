"""CSV and JSON Lines, as people and programs save them."""
