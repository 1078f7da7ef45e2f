"""Hugging Face folders and Megatron checkpoints, in and out."""
