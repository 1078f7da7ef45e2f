"""Reinforcement learning: the verbalizer is paid for what the reconstructor recovers."""
