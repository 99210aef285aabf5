"""The socket between an engine's process and the process that started it."""
