"""Rough estimates of what a recipe needs, in memory and in time, before any weights load."""

import math
import os
import time
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist

from nla_megatron.compat.devices import device, share_gpus_if_needed
from nla_megatron.errors import InputError
from nla_megatron.making.recipe import Recipe
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.sizes import inner_width, parameters_of
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.memory import free_gpu_memory

EFFICIENCY = 0.4
"""Of the speed of one large matrix product, what a whole model reaches."""
TRAINED_BYTES = 16
"""Besides a trained weight: its gradient, its copy in fp32, and Adam's two moments."""
OWN_TOKENS = 22
"""Of a row, besides its explanation: the tags, and the prompt from the vector on."""
REPORT_TOKENS = 600
"""What `evaluate` reads and writes for one row, over all of its models."""
FEWEST_STEPS = 20
"""Of `train`. After fewer, a verbalizer does not even write its tags."""
START_SECONDS = {"cuda": 15, "cpu": 2}
"""For a step to load its models and data."""
GIB = 2**30


@dataclass(frozen=True)
class Machine:
    """What the weakest rank has."""

    memory: int
    flops: float
    ranks: int

    @classmethod
    def measure(cls, dtype: torch.dtype) -> Self:
        if torch.cuda.is_available():
            memory, size = free_gpu_memory() // share_gpus_if_needed(), 4096
        else:
            whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            memory, size = whole // int(os.getenv("LOCAL_WORLD_SIZE", 1)), 512
        matrix, seconds = torch.ones(size, size, dtype=dtype, device=device()), []
        for _ in range(8):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        least = torch.tensor([memory, 2 * size**3 / min(seconds)], device=device())
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return cls(int(least[0]), float(least[1]), dist.get_world_size())


@dataclass(frozen=True)
class Costs:
    architecture: Architecture
    recipe: Recipe
    layout: Layout
    machine: Machine

    @property
    def copies(self) -> int:
        return self.machine.ranks // self._shards

    def check_fits(self, name: str) -> None:
        if (needed := self._fixed_bytes(halves=2) + 4 * self._row_bytes) > self.machine.memory:
            remedy = "" if self.recipe.lora_rank else "Train adapters, with --lora-rank 32. Or: "
            raise InputError(
                f"{name} does not fit: training both halves needs about {needed / GIB:,.1f} GiB on "
                f"each rank, and {self.machine.memory / GIB:,.1f} are free. {remedy}Split it over "
                "more GPUs, with torchrun and --tensor-model-parallel-size."
            )

    @property
    def trains_side_by_side(self) -> bool:
        """Only a model whose whole batches fit together leaves the machine idle enough to gain.

        The reconstructor has fewer blocks, shorter rows and no logits.
        """
        both = 2 * self._fixed_bytes(halves=1) + 1.6 * self.recipe.train_batch * self._row_bytes
        return self.machine.ranks == 1 and both < 0.9 * self.machine.memory

    def train_batches(self) -> tuple[int, int]:
        """Return the rows in a step, and in a pass. Megatron needs one to divide the other."""
        share = -(-self.recipe.train_batch // self.copies)
        most = self._rows_in(0.8 * (self.machine.memory - self._fixed_bytes(halves=1)))
        return share * self.copies, max(n for n in range(1, most + 1) if not share % n)

    def rl_batches(self) -> tuple[int, int]:
        """Return the vectors in a step, and the rows in a pass. The cache needs some room too."""
        vectors = -(-self.recipe.rl_batch // self.copies) * self.copies
        rows = vectors * self.recipe.group_size // self.copies
        most = self._rows_in(0.6 * (self.machine.memory - self._fixed_bytes(halves=2)))
        passes = math.ceil(rows / most)
        return vectors, math.ceil(rows / passes)  # so that the last pass is not a small one

    def texts_in(self, seconds: float) -> int:
        """Return how many texts the model can read in that time."""
        return int(seconds / self._seconds(self.recipe.text_tokens))

    @property
    def report_seconds(self) -> float:
        """For one layer."""
        return self.recipe.report_seconds + self._seconds(self.recipe.report_rows * REPORT_TOKENS)

    @property
    def rl_step_seconds(self) -> float:
        """Sampling, the reference, and two passes forward and back."""
        return self._seconds(8 * self.recipe.rl_batch * self.recipe.group_size * self._row_tokens)

    def least_seconds(self, layers: int) -> float:
        """Return the time below which nothing can be learnt."""
        steps = min(FEWEST_STEPS, self.recipe.train_steps)
        training = self._seconds(2 * 3 * steps * self.recipe.train_batch * self._row_tokens)
        rl = 3 * self.rl_step_seconds * bool(self.recipe.rl_steps)
        return 4 * START_SECONDS[device().type] + training + rl + layers * self.report_seconds

    @property
    def _shards(self) -> int:
        return self.layout.tensor_model_parallel_size * self.layout.pipeline_model_parallel_size

    @property
    def _row_tokens(self) -> int:
        """Rows share the start of their prompt."""
        return OWN_TOKENS + self.recipe.explanation_tokens

    @property
    def _row_bytes(self) -> float:
        """What a pass keeps of one row for its way back, and the logits of its answer."""
        architecture, recipe = self.architecture, self.recipe
        block = 12 * architecture.width + 4 * inner_width(architecture, active=True)
        token = architecture.blocks * block * self.layout.params_dtype.itemsize
        logits = 8 * architecture.vocab_size * recipe.explanation_tokens
        whole = self._row_tokens * token + logits
        return whole / self.layout.tensor_model_parallel_size

    def _fixed_bytes(self, *, halves: int) -> float:
        """Weights and optimizers. With two halves, as in `rl`, each also has a frozen twin."""
        count, size = parameters_of(self.architecture), self.layout.params_dtype.itemsize
        if rank := self.recipe.lora_rank:
            adapters = 20 * rank * self.architecture.width * self.architecture.blocks
            return (count * size + halves * adapters * (size + TRAINED_BYTES)) / self._shards
        return halves * count * (halves * size + TRAINED_BYTES) / self._shards

    def _rows_in(self, memory: float) -> int:
        return max(1, min(self.recipe.micro_batch, int(memory / self._row_bytes)))

    def _seconds(self, tokens: int) -> float:
        """Of one pass forward."""
        speed = EFFICIENCY * self.machine.flops * self.machine.ranks
        return 2 * parameters_of(self.architecture, active=True) * tokens / speed
