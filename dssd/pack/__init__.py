"""A pack is what `dssd train` makes for one model: its exit head, phrases and scorer."""
