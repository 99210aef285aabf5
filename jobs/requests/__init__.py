"""The parts that request schemas are made of, and the wording of their errors."""
