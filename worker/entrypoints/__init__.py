"""The processes that the command line starts."""
