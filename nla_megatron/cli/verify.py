"""Prove that injection is exact under your layout. Takes Megatron's parallelism flags.

It compares the loss and every gradient of a small model with one rank's, in fp32 unless --bf16.
"""

import torch.distributed as dist

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.compat.version import require_megatron
from nla_megatron.console import is_first_rank


def main(argv: list[str]) -> None:
    prepare_machine()
    require_megatron("verify")
    from nla_megatron.training.pretrain import parse
    from nla_megatron.verify.proof import verify
    from nla_megatron.verify.verdict import report

    results = verify(parse(argv, "verify", __doc__))
    try:
        report(results, show=is_first_rank())
    finally:
        dist.barrier()  # or a rank that fails first ends the one that is printing
