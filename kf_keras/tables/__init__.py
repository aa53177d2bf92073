"""Tables as named, typed columns, and readers of table files."""
