"""Model families, checkpoint formats and tokenizers."""
