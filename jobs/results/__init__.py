"""From checkpoints to a job's three result files, and from the store to the user."""
