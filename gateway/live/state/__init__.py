"""The state folder: the journal, its entries, and how far each table has got."""
