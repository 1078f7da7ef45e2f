"""Templates, markers, and text to tokens. Never imports Megatron."""
