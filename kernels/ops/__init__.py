"""The operations of a model step. Each has a spec, a kernel protocol and a reference in torch."""
