"""The blocks of a loaded model, as calls to kernels. `models/blocks.py` has their specs."""
