"""A job's results as a table: the input's own columns, and the answers beside them."""
