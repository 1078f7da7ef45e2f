"""Layers for Megatron's specs, and what is done to a model from outside."""
