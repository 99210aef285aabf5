"""Scores whole labels after a prompt, in place of generating an answer."""
