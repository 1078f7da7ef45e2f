"""Each mistake gets one message with its cause, before any step."""

from dataclasses import replace

import pytest

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.injection.sites import Marker
from tests.tiny import save_tiny_data, save_tiny_model, tiny_sidecar, tiny_vectors
from tests.training.runs import train_each

# {name} is a file that the fixture makes.
MISTAKES = {
    "--nla-hf-model {wide}": "vectors are 32 wide, but the model is 64 wide",
    "--nla-data {unmarked}": "row 1: it has 1 vector(s) for 0 site(s)",
    "--nla-sidecar {other_tokenizer}": "the sidecar: the marker 'ω' should be token 9",
    "--nla-data {unscaled}": "Pass --nla-injection-scale",
    "--nla-injection-scale big": "--nla-injection-scale: 'big' is not a scale",
    "--nla-inject-layer 2": "--nla-inject-layer is for add mode",
    "--nla-mode add --nla-inject-layer 3": "added at block 3 would reach no later token",
    "--nla-mode add --nla-inject-layer 4": "is not one of this model's blocks, 0 to 3",
    "--nla-hf-model {easy_nla}": "Pass --nla-mode add",
    "--nla-role ar --nla-extract-layer 9": "layer 9 is not one of this model's blocks",
    "--seq-length 16": "raise --seq-length",
    "--hidden-size 64": "--hidden-size is 64, but",
    "--tensor-model-parallel-size 2": "torchrun --nproc-per-node 2",
    "--micro-batch-size 3 --global-batch-size 4": "Megatron refuses these flags",
    "--wandb-project p --wandb-exp-name e": "--wandb-project needs",
    "--swiglu --squared-relu": "Megatron refuses these flags: assert not args.swiglu",
    "--softmax-type learnable --transformer-impl local": "Add --nla-no-packing",
    "--train-full-dataset": "--train-full-dataset cannot",
    "--ddp-average-in-collective": "--ddp-average-in-collective cannot",
    "--phase-transition-iterations 1": "--phase-transition-iterations cannot",
    "--mtp-num-layers 1": "--mtp-num-layers cannot go with --nla-inject",
    "--hybrid-layer-pattern *-/*": "--hybrid-layer-pattern cannot",
    "--overlap-moe-expert-parallel-comm": "--overlap-moe-expert-parallel-comm cannot",
    "--cuda-graph-impl local": "--cuda-graph-impl cannot",
    "--sequence-packing-scheduler dp_balanced": "--sequence-packing-scheduler cannot",
    "--dynamic-context-parallel": "--dynamic-context-parallel cannot",
    "--linear-cp-layout contiguous": "--linear-cp-layout cannot",
    "--sft": "--sft cannot",
}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder, sidecar = tmp_path_factory.mktemp("mistakes"), tiny_sidecar(stage="av_sft")
    files = {
        "wide": save_tiny_model(folder / "wide", hidden_size=64),
        "easy_nla": save_tiny_model(folder / "easy"),
        "unscaled": save_tiny_data(folder / "unscaled.parquet", injection_scale=None),
        "unmarked": folder / "unmarked.parquet",
        "other_tokenizer": folder / "other.yaml",
    }
    save_sidecar(replace(sidecar, kind="dataset"), files["easy_nla"])
    save_sidecar(replace(sidecar, marker=Marker(9, 8, 7)), files["other_tokenizer"])
    rows = {"prompt": ["<c><INJECT></c> is", "no marker"], "response": ["a", "b"]}
    write_activations(files["unmarked"], [rows | {"activation_vector": tiny_vectors(2)}], sidecar)
    commands = {flags: [*tiny.flags, *flags.format(**files).split()] for flags in MISTAKES}
    return train_each(1, folder, commands)


@pytest.mark.parametrize(("flags", "message"), MISTAKES.items())
def test_a_mistake_is_named_before_the_first_step(runs, flags, message):
    assert message in (runs[flags].error or "")
    assert not runs[flags].logged("lm loss")
