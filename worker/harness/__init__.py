"""The `batchmill` model type of lm-evaluation-harness. It needs the extra `lm-eval`."""
