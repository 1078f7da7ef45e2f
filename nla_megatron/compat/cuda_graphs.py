"""Letting go of an engine's CUDA graphs.

Megatron lists every graph for good. That keeps its model on the GPU, and NCCL waits for ever to
close a group whose collectives are in a live graph.
"""

import functools
from typing import Any

import torch.distributed as dist

from nla_megatron.compat.patching import wrap


def forget_cuda_graphs(model: Any) -> None:
    """End `model`'s graphs, and leave those of other models."""
    from megatron.core.transformer.cuda_graphs import CudaGraphManager, _CudagraphGlobalRecord

    modules, record = set(model.modules()), _CudagraphGlobalRecord
    ours = {runner for runner in record.captured_runners if runner.base_module in modules}
    for runner in ours:
        runner.fwd_graph = None  # now: the runner is in a cycle, and may outlive its group
    record.captured_runners.difference_update(ours)
    record.cudagraph_inference_record = [
        entry for entry in record.cudagraph_inference_record if entry[0] not in ours
    ]
    if ours and not record.captured_runners:
        CudaGraphManager.global_mempool = None  # it ends with its last graph


@functools.cache
def release_graphs_before_groups() -> None:
    """Let a program end with `destroy_process_group()`, though it knows nothing of the graphs."""
    from megatron.core.transformer.cuda_graphs import release_all_cuda_graphs

    def destroy(original: Any, group: Any = None) -> None:
        if group is None or group is dist.group.WORLD:
            release_all_cuda_graphs()
        original(group)

    wrap("torch.distributed:destroy_process_group", destroy)
