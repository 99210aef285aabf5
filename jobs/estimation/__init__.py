"""`batchmill estimate`: a job's time and cost. worker/estimation measures each of its models."""
