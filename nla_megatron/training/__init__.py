"""Training with injection: in any pretrain script, in the built-in one, or step by step."""
