"""Attention, and the engine's Triton kernels for rotary positions and the activation."""
