"""Answers that need not be computed: those of earlier jobs, and those of identical requests."""
