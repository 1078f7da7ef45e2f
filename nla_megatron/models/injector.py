"""The hooks that apply a plan inside a Megatron model, on whichever rank holds the site."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from nla_megatron.compat.types import Model
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InjectionError, InputError
from nla_megatron.injection.plan import Plan, Write

_INJECTORS: weakref.WeakKeyDictionary[nn.Module, "Injector"] = weakref.WeakKeyDictionary()


def injector_of(model: Model) -> "Injector | None":
    """Return the injector of `model`, also through Megatron's DDP and fp16 wrappers."""
    while model is not None and model not in _INJECTORS:
        model = getattr(model, "module", None)
    return None if model is None else _INJECTORS[model]


def sidecar_of(model: Model) -> Sidecar | None:
    """Return how `model` takes vectors, or None if it reads plain text."""
    injector = injector_of(model)
    return injector.sidecar if injector else None


def injecting(model: Model, plan: Plan | None) -> contextlib.AbstractContextManager[None]:
    """Surround one forward pass of `model`. With no plan, it reads plain text."""
    if plan is None:
        return contextlib.nullcontext()
    if (injector := injector_of(model)) is None:
        raise InjectionError("there are vectors to inject, but this model was built to take none.")
    return injector.applying(plan)


class Injector:
    """Injects into one model chunk: a `GPTModel`, `HybridModel` or `T5Model`, or a stage of it."""

    def __init__(self, model: Model, sidecar: Sidecar, *, steers: bool = False) -> None:
        """`sidecar` is settled. An encoder-decoder takes its vectors in the encoder.

        One that `steers` is in add mode, but leaves the vectors' norms as they are.
        """
        assert sidecar.mode is not None
        mode, layer = sidecar.mode, sidecar.inject_layer or 0
        stack = model.encoder if hasattr(model, "encoder") else model.decoder
        self.sidecar = sidecar
        self._sum: Write = "shift" if steers else "add"
        self._tp_group = model.pg_collection.tp
        self._next: Plan | None = None  # of the forward pass that is running
        self._recomputed: Plan | None = None  # of the backward pass that is running
        self.writes = 0
        self.holds_site = False

        if mode == "replace" and model.pre_process:
            config = model.config
            self._later_scale = config.mup_embedding_mult if config.use_mup else 1.0
            model.embedding.word_embeddings.register_forward_hook(self._replace)
            self.holds_site = True
        elif mode == "add":
            if not 0 <= layer < stack.config.num_layers:
                raise InputError(
                    f"--nla-inject-layer {layer} is not one of this model's blocks, "
                    f"0 to {stack.config.num_layers - 1}."
                )
            for block in stack.layers:
                if block.layer_number == layer + 1:
                    block.register_forward_hook(self._add)
                    stack.register_forward_pre_hook(self._forget_backward_pass)
                    stack.register_forward_hook(self._remember_for_backward_pass)
                    self.holds_site = True
        _INJECTORS[model] = self

    @contextlib.contextmanager
    def offering(self, plan: Plan) -> Iterator[None]:
        """Apply `plan` however often the hook runs, as in a CUDA graph's capture. See `writes`."""
        self._next, self.writes = plan, 0
        try:
            yield
        finally:
            self._next = None

    @contextlib.contextmanager
    def applying(self, plan: Plan) -> Iterator[None]:
        """Apply `plan`, whose slots are shaped like this rank's tokens, to one forward pass."""
        with self.offering(plan):
            yield
        if self.holds_site and self.writes != 1:
            raise InjectionError(
                f"the injection hook ran {self.writes} times in one forward pass, not once. "
                "The step passes decoder_input, calls the model's parts itself or twice, or "
                "replays a CUDA graph. Call the model once, on input_ids."
            )

    def seq_slice(self, plan: Plan, length: int) -> tuple[int, int]:
        """Return the positions that this rank's `length` hidden states cover.

        The shape decides, not the sequence-parallel flag: some embeddings are scattered late.
        """
        whole = plan.slots.shape[1]
        if length == whole:
            return 0, whole
        if length * self._tp_group.size() != whole:
            raise InjectionError(
                f"the plan covers {whole} positions, but this rank holds {length}: neither all "
                f"of them nor one of {self._tp_group.size()} sequence-parallel shards."
            )
        start = self._tp_group.rank() * length
        return start, start + length

    def _write(self, plan: Plan, hidden: Tensor, mode: Write, *, sequence_first: bool) -> Tensor:
        self.writes += 1
        plan = plan.shard(*self.seq_slice(plan, hidden.shape[0 if sequence_first else 1]))
        plan = plan.sequence_first() if sequence_first else plan
        if plan.slots.shape != hidden.shape[:2]:
            raise InjectionError(
                f"the plan is {list(plan.slots.shape)}, but the hidden states are "
                f"{list(hidden.shape)}: the batch was reshaped after its sites were found."
            )
        return plan.apply(hidden, mode)

    def _replace(self, lookup: Any, inputs: Any, embeddings: Tensor) -> Tensor:
        if (plan := self._next) is None:
            return embeddings
        if self._later_scale != 1.0:
            plan = Plan(plan.slots, plan.vectors / self._later_scale)
        scattered = lookup.reduce_scatter_embeddings
        return self._write(plan, embeddings, "replace", sequence_first=scattered)

    def _add(self, block: nn.Module, inputs: Any, output: Any) -> Any:
        if (plan := self._next or self._recomputed) is None:
            return output
        if isinstance(output, tuple):
            return (self._write(plan, output[0], self._sum, sequence_first=True), *output[1:])
        return self._write(plan, output, self._sum, sequence_first=True)

    # Full recompute reruns the block during the backward pass, by when a pipeline has begun
    # other micro-batches. So each output carries its plan, and hands it back with its gradient.

    def _remember_for_backward_pass(self, stack: nn.Module, inputs: Any, output: Tensor) -> None:
        plan = self._next
        if output.requires_grad:
            output.register_hook(lambda gradient: setattr(self, "_recomputed", plan))

    def _forget_backward_pass(self, stack: nn.Module, inputs: Any) -> None:
        self._recomputed = None
