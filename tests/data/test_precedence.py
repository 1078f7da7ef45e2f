from argparse import Namespace

import pytest

from nla_megatron import InputError
from nla_megatron.data.precedence import settle_injection
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.flags import overrides_from

DATA = Sidecar(kind="dataset", injection_scale=1.0, extract_layer=3)
MODEL = Sidecar(kind="model", injection_scale=2.0)


def settle(model=MODEL, **flags):
    return settle_injection(overrides_from(Namespace(**flags)), model, DATA, width=16)


def test_a_flag_beats_the_checkpoint_which_beats_the_data():
    assert settle(nla_injection_scale="sqrt_d_model").injection_scale == 4
    assert settle(nla_injection_scale="raw").injection_scale is None
    assert settle().injection_scale == 2
    assert settle(model=None).injection_scale == 1
    assert settle().extract_layer == 3


def test_add_mode_writes_raw_vectors_on_block_1_unless_told_otherwise():
    default = settle(nla_mode="add")
    assert (default.inject_layer, default.injection_scale) == (1, None)
    assert settle(nla_mode="add", nla_inject_layer=0).inject_layer == 0


def test_a_model_with_a_datasets_sidecar_is_asked_for_its_mode():
    with pytest.raises(InputError, match="Pass --nla-mode"):
        settle(model=DATA)
    assert settle(model=DATA, nla_mode="add").mode == "add"


def test_a_named_sidecar_beats_the_checkpoint_and_loses_to_a_flag(tmp_path):
    (file := tmp_path / "named.yaml").write_text("extraction: {injection_scale: 3}")
    assert settle(nla_sidecar=file).injection_scale == 3
    assert settle(nla_sidecar=file, nla_injection_scale="7").injection_scale == 7
