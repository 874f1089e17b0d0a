"""Turning a step that is written in ordinary JAX into one that XLA and the GPU kernel run fast."""
