"""A report as an HTML page, or as tables for a terminal."""
