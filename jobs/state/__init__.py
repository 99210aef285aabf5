"""What the store holds about a job: its definition, its state, its leases and its manifest."""
