"""An engine's sizes and switches, and the `InferenceConfig` that Megatron is given for them."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from nla_megatron.compat.devices import device, share_gpus_if_needed
from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError
from nla_megatron.runtime.memory import free_gpu_memory

if TYPE_CHECKING:
    from megatron.core.inference.config import InferenceConfig

BLOCK_SIZE = 16
"""Only whole blocks are shared, and Megatron's default of 256 tokens is longer than a prompt."""

DEFAULT_MAX_LENGTH = 4096
USUAL_LENGTH = 256
"""Of an answer, and the part of its prompt that it does not share."""


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None means a default that suits the model and the machine."""

    max_length: int | None = None
    max_requests: int | None = None
    max_tokens: int | None = None
    cache_gb: float | None = None
    cuda_graphs: bool = True
    shard_logits: bool = False
    trains: bool = False
    """Whether the model also takes training steps, whose activations need room."""
    config: dict[str, Any] = field(default_factory=dict)
    """Any other field of Megatron's `InferenceConfig`."""

    @property
    def step_tokens(self) -> int:
        return self.max_tokens or (8192 if torch.cuda.is_available() else 1024)

    def length_for(self, model: Model) -> int:
        length = self.max_length or min(model.max_sequence_length, DEFAULT_MAX_LENGTH)
        if length > model.max_sequence_length:
            raise InputError(f"this model has {model.max_sequence_length} positions, not {length}.")
        return length

    def has_graphs(self, model: Model) -> bool:
        # Routing to experts waits for the GPU at each step, which a graph cannot.
        return self.cuda_graphs and torch.cuda.is_available() and not model.config.num_moe_experts


def inference_config(model: Model, options: EngineOptions) -> "InferenceConfig":
    from megatron.core.inference.config import (
        CudaGraphSizingDistribution,
        InferenceConfig,
        MambaInferenceStateConfig,
        PrefixCachingCoordinatorPolicy,
    )

    def in_whole_shards(count: int) -> int:
        return count + -count % model.config.tensor_model_parallel_size

    length, on_gpu = options.length_for(model), torch.cuda.is_available()
    tokens = in_whole_shards(options.step_tokens)
    requests = min(tokens, in_whole_shards(options.max_requests or (256 if on_gpu else 64)))
    cache_gb = options.cache_gb or _cache_gb(model, requests, length)
    if on_gpu and not options.max_requests:
        # The matrix products gain from more rows, where the cache holds an explanation for each.
        fitting = cache_gb * 2**30 / (token_bytes(model) * USUAL_LENGTH)
        requests = max([requests, *(n for n in (512, 1024) if n <= min(fitting, tokens))])
        requests = min(tokens, in_whole_shards(requests))
    settings = {
        "block_size_tokens": BLOCK_SIZE,
        "buffer_size_gb": cache_gb,
        "max_sequence_length": length,
        "max_requests": requests,
        "max_tokens": tokens,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        # Routing by prefix would favour one replica, since all prompts begin alike.
        "prefix_caching_coordinator_policy": PrefixCachingCoordinatorPolicy.LOAD_BALANCED,
        "mamba_inference_state_config": MambaInferenceStateConfig.from_model(model),
        # For decoding: one request, two, and each eighth of the batch.
        "num_cuda_graphs": 10 if options.has_graphs(model) else None,
        # The default captures three times as many graphs for prompts, which are short here.
        "cuda_graph_sizing_distribution": CudaGraphSizingDistribution.LINEAR,
    }
    if not on_gpu:
        # A server's ranks run empty steps until they next compare notes, and here a step is slow.
        settings["ep_consensus_interval"] = 1
    if has_recurrent_states(model):
        settings |= _with_room_for_states(model, options, settings)
    return InferenceConfig(**settings | options.config)


def has_recurrent_states(model: Model) -> bool:
    """True for a model with our Gated DeltaNet. Megatron's own names its variant."""
    config = model.config
    return bool(config.linear_attention_freq) and not config.experimental_attention_variant


def _with_room_for_states(
    model: Model, options: EngineOptions, settings: dict[str, Any]
) -> dict[str, Any]:
    """A request's state is far larger than its keys and values, so it sets the batch.

    Where the usual room is too little for `FULL_BATCH`, it grows to five sixths of what is free.
    """
    from nla_megatron.generation.recurrent_states import (
        FULL_BATCH,
        PREFIX_STATES,
        state_config,
        state_gb,
    )

    states, room = state_config(model, BLOCK_SIZE), _agreed_gb(cache_room())
    each, config = state_gb(states), model.config
    attending = max(config.linear_attention_freq.count(0), 1) / config.num_layers
    token_gb = token_bytes(model) * attending / 2**30
    request_gb, prefixes_gb = each + USUAL_LENGTH * token_gb, PREFIX_STATES * each
    if not (options.trains or options.max_requests):
        room = min(max(room, FULL_BATCH * request_gb + prefixes_gb), room * 5 / 3)
    ranks, requests = config.tensor_model_parallel_size, settings["max_requests"]
    if not options.max_requests:
        requests = min(requests, max(int((room - prefixes_gb) / request_gb) // ranks, 1) * ranks)
    longest_gb = (settings["max_sequence_length"] + 2 * BLOCK_SIZE) * token_gb
    # The longest request must fit, even where states have taken all the room.
    left = max(room - prefixes_gb - requests * each, longest_gb)
    cache_gb = options.cache_gb or min(requests * longest_gb, left)
    return {
        "mamba_inference_state_config": states,
        "max_requests": requests,
        "buffer_size_gb": cache_gb + requests * each,
        "prefix_caching_mamba_gb": prefixes_gb,
        # Which states a step's prompts leave in the prefix cache is worked out on the host.
        "use_cuda_graphs_for_non_decode_steps": False,
    }


def _cache_gb(model: Model, requests: int, length: int) -> float:
    """Room for a full batch, if there is that much."""
    tokens = (requests * math.ceil(length / BLOCK_SIZE) + 1) * BLOCK_SIZE  # one block is a spare
    return _agreed_gb(min(tokens * token_bytes(model), cache_room()))


def cache_room() -> int:
    """Half of this rank's free GPU memory, or 1 GiB on CPU."""
    if not torch.cuda.is_available():
        return 2**30
    return free_gpu_memory() // (2 * share_gpus_if_needed())


def _agreed_gb(size: int) -> float:
    """Ranks schedule in lockstep, so they must agree on the number of blocks."""
    dist.all_reduce(least := torch.tensor(size, device=device()), dist.ReduceOp.MIN)
    return least.item() / 2**30


def token_bytes(model: Model) -> int:
    config = model.config
    heads = math.ceil(config.num_query_groups / config.tensor_model_parallel_size)
    return 2 * config.num_layers * heads * config.kv_channels * config.params_dtype.itemsize
