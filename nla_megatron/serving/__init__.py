"""Generation with injected vectors: Megatron's engine, our sampler, HTTP and a client."""
