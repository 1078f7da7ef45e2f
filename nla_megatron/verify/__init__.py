"""Proving a layout: `pretrain()`'s loss and gradients against one rank that injects by hand."""
