"""`batchmill run`: one job on this machine, with no services."""
