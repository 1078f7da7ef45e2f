"""Megatron's `T5Model`, with attention layers that can decode from a cache."""
