"""Triton kernels for the engine: attention, rotary positions and the activation."""
