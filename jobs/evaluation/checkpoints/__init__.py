"""Finding the checkpoints of a training run, and telling the whole ones from the rest."""
