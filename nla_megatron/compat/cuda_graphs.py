"""CUDA graphs for a model that was built without them, and that also trains.

Megatron gives a model its graphs as it builds it, and they then also take over its training. It
lists them for good, which keeps the model on the GPU, and NCCL waits for ever to close a group
whose collectives are in a live graph.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.inference.engines.dynamic import engine as engine_module
from megatron.core.transformer import cuda_graphs
from megatron.core.transformer.enums import InferenceCudaGraphScope
from megatron.core.transformer.module import GraphableMegatronModule

from nla_megatron.compat.patching import adding, override, overriding, wrap
from nla_megatron.compat.types import Model


class EngineGraphs:
    """One engine's graphs, with a memory pool of their own. They run only while `installed`."""

    def __init__(self, model: Model) -> None:
        _release_graphs_before_groups()
        self._model = model
        # A later stage's input is at a new address each step, which only a layer's graph copies.
        self._by_layer = model.pg_collection.pp.size() > 1
        parts = (part for part in model.modules() if isinstance(part, GraphableMegatronModule))
        self._configs = list({id(part.config): part.config for part in parts}.values())
        self._managers: dict[Any, Any] = {}
        self.release()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        scope = InferenceCudaGraphScope["layer" if self._by_layer else "block"]
        modules = list(self._model.decoder.layers) if self._by_layer else [self._model]
        with contextlib.ExitStack() as stack:
            lend = stack.enter_context
            lend(overriding(cuda_graphs.CudaGraphManager, global_mempool=self._pool))
            record = cuda_graphs._CudagraphGlobalRecord
            lend(overriding(record, cudagraph_inference_record=self._record))
            for config in self._configs:
                lend(overriding(config, cuda_graph_impl="local", inference_cuda_graph_scope=scope))
            for module in modules:
                first, last = module is modules[0], module is modules[-1]
                lend(adding(module, cudagraph_manager=self._manager_of(module)))
                lend(adding(module, is_first_layer=first, is_last_layer=last))
            yield

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Surround the engine's capture of all its graphs."""
        with overriding(engine_module, HAVE_TQDM=False):
            yield
        self._addresses = self._weight_addresses()
        # Megatron replaces a scratch buffer when another pass needs more, but a graph goes on
        # writing to the old one.
        self._scratch = list(parallel_state.get_global_memory_buffer().buffer.values())

    @property
    def weights_have_moved(self) -> bool:
        """A graph holds their addresses, and the distributed optimizer gives them new ones."""
        return self._addresses != self._weight_addresses()

    def release(self) -> None:
        """End the graphs now: they are in cycles, and a collection could come during a capture."""
        for manager in self._managers.values():
            for runner in manager.cudagraph_runners:
                override(runner, fwd_graph=None)
            manager.cudagraph_runners.clear()
            manager.custom_cudagraphs_lookup_table.clear()
        self._pool = torch.cuda.graph_pool_handle()
        self._record: list[Any] = []
        self._addresses, self._scratch = [], []

    def _manager_of(self, module: Any) -> Any:
        if module not in self._managers:
            # The first manager of a process moves it to another stream. Leaving moves it back.
            with torch.cuda.stream(torch.cuda.current_stream()):
                self._managers[module] = cuda_graphs.CudaGraphManager(
                    module.config, need_backward=False, num_warmup_steps=1
                )
        return self._managers[module]

    def _weight_addresses(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._model.parameters()]


@functools.cache
def _release_graphs_before_groups() -> None:
    """Let a program end with `destroy_process_group()`, though it knows nothing of the graphs."""

    def destroy(original: Any, group: Any = None) -> None:
        if group is None or group is dist.group.WORLD:
            cuda_graphs.release_all_cuda_graphs()
        original(group)

    wrap("torch.distributed:destroy_process_group", destroy)
