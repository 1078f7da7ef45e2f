"""HTTP: Megatron's OpenAI-compatible server with vectors, and its client."""
