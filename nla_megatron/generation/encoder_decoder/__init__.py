"""Cached decoding for encoder-decoder models."""
