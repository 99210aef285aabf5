"""Compiles the Triton kernels for a GPU that is not there. Needs the interpreter to be off."""

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # bytes for a program, by capability
DTYPES = ("bfloat16", "float16", "float32")
