"""Attention, the delta rule, and Triton kernels for rotary positions, norms, SwiGLU and loss."""

from typing import Any

type AutogradContext = Any
"""Where a function's forward leaves what its backward needs."""
