"""Reading and writing activations, text and sidecars. Never imports Megatron."""
