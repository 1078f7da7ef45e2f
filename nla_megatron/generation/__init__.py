"""Generating with injected vectors: Megatron's engine, and cached encoder-decoder decoding."""
