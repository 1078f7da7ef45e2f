"""Layers and families, building a model, and what is done to it from outside."""
