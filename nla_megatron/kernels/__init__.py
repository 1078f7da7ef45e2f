"""Attention, and Triton kernels for rotary positions, norms, the activation and the loss."""
