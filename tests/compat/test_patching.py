import sys
from types import ModuleType

import pytest

from nla_megatron.compat.patching import wrap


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
