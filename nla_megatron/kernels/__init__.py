"""Attention, the delta rule, and Triton kernels for rotary positions, norms, SwiGLU and loss."""
