"""Every patch to Megatron or torch, and what it takes to run Megatron on this machine."""
