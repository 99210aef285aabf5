"""Redis: the queues that wake workers, and the inbox's rejected messages."""
