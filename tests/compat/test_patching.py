import sys
from types import ModuleType

import pytest

from nla_megatron.compat.patching import override, overriding, skip, wrap, wrapping
from nla_megatron.errors import InputError
from tests.launch import python


@pytest.mark.parametrize(
    ("args", "kwargs"), [((1, 2), {}), ((1,), {"freqs": 2}), ((), {"freqs": 2, "t": 1})]
)
def test_a_wrapper_gets_its_arguments_however_the_caller_passes_them(monkeypatch, args, kwargs):
    def wrapper(original, heads, angles, **rest):
        return heads, angles, rest, original(heads, angles, **rest)

    monkeypatch.setitem(sys.modules, "patched", module := ModuleType("patched"))
    module.rotate = lambda t, freqs, scale: (t - freqs) * scale
    wrap("patched:rotate", wrapper)
    assert module.rotate(*args, **kwargs, scale=3) == (1, 2, {"scale": 3}, -3)


@pytest.mark.parametrize(
    "patch",
    [
        lambda module: wrap("patched:rotate", print),
        lambda module: skip("patched:rotate"),
        lambda module: wrapping("patched:rotate", print),
        lambda module: override(module, rotate=print),
        lambda module: overriding(module, rotate=print),
    ],
)
def test_a_patch_of_a_renamed_symbol_fails_by_its_name_and_changes_nothing(monkeypatch, patch):
    monkeypatch.setitem(sys.modules, "patched", module := ModuleType("patched"))
    module.turn = print
    with pytest.raises(InputError, match=r"patched.rotate.* is missing"):
        patch(module)
    assert not hasattr(module, "rotate")


def test_an_engine_whose_method_was_renamed_is_refused_by_that_name():
    code = "from tests.compat.seams import renamed\n"
    code += "with renamed('megatron.core.inference.engines:DynamicInferenceEngine._admit_request'):"
    done = python("-c", code + " import nla_megatron.compat.engine", check=False)
    assert "DynamicInferenceEngine._admit_request, which is missing" in done.stderr
