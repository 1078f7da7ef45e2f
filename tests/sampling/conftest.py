from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from nla_megatron.sampling import pipeline, twin


class Backend(NamedTuple):
    device: str
    interpreted: bool

    def draws(self, interpreted):
        """Return how many draws to make: many, or this few in the slow interpreter."""
        return interpreted if self.interpreted else 20_000

    def repeat(self, row, interpreted):
        return torch.as_tensor(row).to(self.device).expand(self.draws(interpreted), -1)

    def generator(self, seed):
        return torch.Generator(self.device).manual_seed(seed)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernels(monkeypatch):
    """Send the public functions to the Triton kernels: on the GPU, or else interpreted."""
    if torch.cuda.is_available():
        return Backend("cuda", interpreted=False)
    monkeypatch.setattr(twin, "draw", pipeline.draw)
    _hasten_interpreter(monkeypatch)
    return Backend("cpu", interpreted=True)


def _hasten_interpreter(monkeypatch):
    """Skip most of its work: setting itself up for each function, making types, overflow checks.

    Those checks end in device assertions, which only Triton's debug mode acts on.
    """
    from triton.language import block_type
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    call, seen = InterpretedFunction.__call__, set()

    def call_directly(function, *args, **kwargs):
        if function in seen:
            return function.rewrite()(*args, **kwargs)
        seen.add(function)
        return call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_directly)
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)
    for owner, name in (
        (interpreter, "_get_np_dtype"),
        (block_type, "with_element_ty"),
        (block_type, "to_ir"),
    ):
        monkeypatch.setattr(owner, name, _cached_by_name(getattr(owner, name)))


def _cached_by_name(function):
    results = {}

    def cached(*types):
        key = tuple(getattr(value, "name", None) for value in types)
        if key not in results:
            results[key] = function(*types)
        return results[key]

    return cached


@pytest.fixture(params=["twin", "kernels"])
def backend(request):
    if request.param == "twin":
        return Backend("cpu", interpreted=False)
    return request.getfixturevalue("kernels")
