"""What a run found: as data and JSON, in the terminal, and as a page."""
