"""Reads a checkpoint's tensors, in any file type and quantization format."""
