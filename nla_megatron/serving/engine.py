"""Megatron's dynamic engine, with injection, our sampler and every optimisation on."""

import logging
import math
import os
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from nla_megatron.compat.cuda_graphs import release_graphs_before_groups
from nla_megatron.compat.devices import device
from nla_megatron.compat.flash_attention import stand_in_for_flash_attention
from nla_megatron.compat.fusions import fuse_rope, fuse_swiglu
from nla_megatron.compat.inference import keep_logits_sharded, keep_scratch_memory_usable
from nla_megatron.errors import InputError
from nla_megatron.formats.sidecar import Sidecar
from nla_megatron.runtime.layout import Layout, start_ranks
from nla_megatron.runtime.loading import load_model
from nla_megatron.runtime.source import ModelSource
from nla_megatron.serving.contract import Contract
from nla_megatron.serving.fusions import rotate_in_place, swiglu
from nla_megatron.serving.paged_attention import paged_attention
from nla_megatron.serving.tokenizer import EngineTokenizer

BLOCK_SIZE = 16
"""Only whole blocks are shared, and Megatron's default of 256 tokens is longer than a prompt."""

DEFAULT_MAX_LENGTH = 4096


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None means a default that suits the model and the machine."""

    max_length: int | None = None
    max_requests: int | None = None
    max_tokens: int | None = None
    cache_gb: float | None = None
    cuda_graphs: bool = True
    shard_logits: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    """Any other field of Megatron's `InferenceConfig`."""


def load_engine(
    source: ModelSource, layout: Layout, sidecar: Sidecar | None, options: EngineOptions
) -> Any:
    """Load a model into an engine. With no `sidecar`, the engine reads plain text."""
    if source.architecture.has_value_head:
        raise InputError(f"{source.name} is a reconstructor: it gives vectors, not text.")
    if source.architecture.flags.get("num_experts"):
        options = replace(options, cuda_graphs=False)  # routing waits for the GPU at each step
    tokenizer = EngineTokenizer(source)
    model = load_model(source, layout, **model_flags(layout, options))
    return build_engine(model, tokenizer, sidecar, options)


def model_flags(layout: Layout, options: EngineOptions) -> dict[str, Any]:
    """Start the ranks, and return the flags that a model needs for the engine's CUDA graphs."""
    start_ranks(layout)
    if not (options.cuda_graphs and torch.cuda.is_available()):
        return {}
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    model_parallel_cuda_manual_seed(1234, use_cudagraphable_rng=True, force_reset_rng=True)
    # A later stage's input arrives at a new address each step, which only a layer's graph copies.
    scope = "block" if layout.pipeline_model_parallel_size == 1 else "layer"
    return {
        "cuda_graph_impl": "local",
        "inference_cuda_graph_scope": scope,
        "cuda_graph_warmup_steps": 1,
    }


def build_engine(
    model: Any, tokenizer: Any, sidecar: Sidecar | None, options: EngineOptions
) -> Any:
    """Return the engine. Its `nla_contract` says which requests it takes."""
    from megatron.core.inference.engine_factory import build_dynamic_inference_engine
    from megatron.core.inference.engines import DynamicInferenceEngine

    class Engine(DynamicInferenceEngine):
        def __init__(self, controller: Any, context: Any) -> None:
            equip(self, controller, sidecar, shard_logits=options.shard_logits)
            if torch.cuda.is_available():
                fuse_rope(context, model, rotate_in_place)
                fuse_swiglu(model, swiglu)
            super().__init__(controller, context)

    for part in ("engine", "loop", "coordinator"):  # each turns its own chatter on
        logging.getLogger(f"megatron.core.inference.engines.dynamic.{part}").setLevel("WARNING")
    lift_requirements()
    keep_scratch_memory_usable()
    release_graphs_before_groups()
    return build_dynamic_inference_engine(
        model=model,
        tokenizer=tokenizer,
        inference_config=_inference_config(model, options),
        engine_cls=Engine,
    )


def lift_requirements() -> None:
    """Let engines run without flash-attn, and without a GPU."""
    stand_in_for_flash_attention(paged_attention)
    if not torch.cuda.is_available():
        from nla_megatron.compat.cpu_inference import run_engines_on_cpu

        run_engines_on_cpu()


def equip(
    engine: Any, controller: Any, sidecar: Sidecar | None, *, shard_logits: bool = False
) -> None:
    """Give injection and our sampler to an engine whose `__init__` has not run yet."""
    from nla_megatron.serving.injection import EngineInjector
    from nla_megatron.serving.sampler import set_sampler, vocab_size_of

    wrapper = controller.inference_wrapped_model
    config = wrapper.inference_context.config
    engine.nla_contract = Contract(
        sidecar=sidecar,
        vocab_size=vocab_size_of(controller),
        max_length=config.max_sequence_length,
        log_probs=not shard_logits,
        prompt_log_probs=not config.materialize_only_last_token_logits,
    )
    if shard_logits:
        if wrapper.pp_group.size() > 1:
            raise InputError("--nla-shard-logits needs one pipeline stage. Drop one or the other.")
        keep_logits_sharded(controller, wrapper.model)
    set_sampler(controller, wrapper.tp_group if shard_logits else None)
    if sidecar is not None:
        EngineInjector(engine, controller, sidecar)


def _inference_config(model: Any, options: EngineOptions) -> Any:
    from megatron.core.inference.config import (
        CudaGraphSizingDistribution,
        InferenceConfig,
        MambaInferenceStateConfig,
        PrefixCachingCoordinatorPolicy,
    )

    def in_whole_shards(count: int) -> int:
        return count + -count % model.config.tensor_model_parallel_size

    length = options.max_length or min(model.max_sequence_length, DEFAULT_MAX_LENGTH)
    if length > model.max_sequence_length:
        raise InputError(f"this model has {model.max_sequence_length} positions, not {length}.")
    on_gpu = torch.cuda.is_available()
    tokens = in_whole_shards(options.max_tokens or (8192 if on_gpu else 1024))
    requests = min(tokens, in_whole_shards(options.max_requests or (256 if on_gpu else 64)))
    settings = {
        "block_size_tokens": BLOCK_SIZE,
        "buffer_size_gb": options.cache_gb or _cache_gb(model, requests, length),
        "max_sequence_length": length,
        "max_requests": requests,
        "max_tokens": tokens,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        # Routing by prefix would favour one replica, since all prompts begin alike.
        "prefix_caching_coordinator_policy": PrefixCachingCoordinatorPolicy.LOAD_BALANCED,
        "mamba_inference_state_config": MambaInferenceStateConfig.from_model(model),
        "num_cuda_graphs": 8 if model.config.cuda_graph_impl == "local" else None,
        # The default captures three times as many graphs for prompts, which are short here.
        "cuda_graph_sizing_distribution": CudaGraphSizingDistribution.LINEAR,
    }
    if not on_gpu:
        # A server's ranks run empty steps until they next compare notes, and here a step is slow.
        settings["ep_consensus_interval"] = 1
    return InferenceConfig(**settings | options.config)


def _cache_gb(model: Any, requests: int, length: int) -> float:
    """Room for a full batch, within half of this rank's free GPU memory, or 1 GiB on CPU."""
    config = model.config
    tokens = (requests * math.ceil(length / BLOCK_SIZE) + 1) * BLOCK_SIZE  # one block is a spare
    heads = math.ceil(config.num_query_groups / config.tensor_model_parallel_size)
    token_bytes = 2 * config.num_layers * heads * config.kv_channels * config.params_dtype.itemsize
    room = 2**30
    if torch.cuda.is_available():
        sharers = math.ceil(int(os.getenv("LOCAL_WORLD_SIZE", 1)) / torch.cuda.device_count())
        room = torch.cuda.mem_get_info()[0] // (2 * sharers)
    # Ranks schedule in lockstep, so they must agree on the number of blocks.
    size = torch.tensor(min(tokens * token_bytes, room), device=device())
    dist.all_reduce(size, dist.ReduceOp.MIN)
    return size.item() / 2**30
