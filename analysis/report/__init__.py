"""Results in words, tables and figures, for the terminal and for a page."""
