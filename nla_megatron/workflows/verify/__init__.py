"""Proving a layout: `pretrain()`'s loss and gradients against one rank that injects by hand."""

from nla_megatron.workflows.verify.report import Result, report
from nla_megatron.workflows.verify.run import verify

__all__ = ["Result", "report", "verify"]
