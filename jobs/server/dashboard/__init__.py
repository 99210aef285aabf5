"""Read-only pages about the store, rendered on the server."""
