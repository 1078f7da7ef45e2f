"""The files that users bring: sidecars, activation files, prompts. Never imports Megatron."""
