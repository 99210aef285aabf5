"""From input files to a job in the store."""
