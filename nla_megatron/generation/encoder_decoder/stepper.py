"""One new token for each row, replayed from a CUDA graph where there is a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from nla_megatron.generation.encoder_decoder.cached_decoding import run_chunk
from nla_megatron.generation.encoder_decoder.decoder_cache import Cache, Half

Picker = Callable[[Tensor, Tensor], Tensor]
"""From logits `[rows, vocabulary]` and their positions `[rows]` to tokens, with no waiting."""


class Stepper:
    """Each call appends the last tokens to `cache` and returns the next ones, `[rows]`.

    A graph holds the past's address, so it is captured again whenever the cache grows. The first
    step at each capacity runs eagerly, which also loads and compiles its kernels.
    """

    def __init__(self, cache: Cache, first_tokens: Tensor, pick: Picker) -> None:
        self._cache, self._pick = cache, pick
        self._tokens = first_tokens.clone()
        self._position = first_tokens.new_zeros(1)
        self._warm: Half | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self.captures = 0

    def __call__(self) -> Tensor:
        with self._cache.extending(1) as past:
            self._position.fill_(self._cache.length)
            if past is self._warm and self._tokens.is_cuda:
                self._graph = self._graph or self._capture(past)
                self._graph.replay()
            else:
                self._step(past)
                self._warm, self._graph = past, None
        return self._tokens.clone()

    def _step(self, past: Half) -> None:
        cache, tokens = self._cache, self._tokens
        logits = run_chunk(cache.model, cache.memory, past, tokens[:, None], self._position)
        tokens.copy_(self._pick(logits[:, 0], self._position.repeat(len(tokens))))

    def _capture(self, past: Half) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread may query an event at any time.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._step(past)
        self.captures += 1
        return graph
