"""Training with injection: in any pretrain script, and in the built-in one."""
