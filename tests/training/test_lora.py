"""`train` with LoRA: what it saves, how it resumes, and what starts from it."""

import json
import shutil

import pytest
from torch.distributed.checkpoint import FileSystemReader

from nla_megatron.weights.model_source import open_model
from tests.adapters import load_adapter
from tests.commands import read_json_lines, run_all
from tests.training.expected import verbalizer_loss
from tests.training.runs import KILL_DURING_SECOND_SAVE, train_each

LORA = ["--nla-lora-rank", 4, "--nla-lora-targets", "q_proj", "v_proj", "up_proj", "down_proj"]
STEPS = "--train-iters 6 --micro-batch-size 4 --global-batch-size 8 --lr 1e-2".split()
TP = ["--tensor-model-parallel-size", 2, "--sequence-parallel"]
PP = ["--pipeline-model-parallel-size", 2]
WHOLE_FILE = "--train-iters 1 --micro-batch-size 16 --global-batch-size 32".split()
OWN_MODEL = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 64
--hidden-dropout 0 --attention-dropout 0""".split()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def runs(tiny, folder):
    def saving(name):
        return ["--save", folder / name, "--save-interval", 2]

    sharded = [*tiny.flags, *LORA, *STEPS, *TP, "--use-distributed-optimizer"]
    data = ["--nla-data", tiny.data, *WHOLE_FILE]
    commands = {
        "first": [*tiny.flags, *LORA, *WHOLE_FILE],
        "whole": [*sharded, *saving("whole")],
        "ar": [*tiny.flags, "--nla-role", "ar", *LORA, *STEPS, *PP, *saving("ar")],
        "more": [*data, "--nla-hf-model", folder / "whole", "--nla-lora-rank", 2, *saving("more")],
        "all weights": [*data, "--nla-hf-model", folder / "whole", *saving("full")],
        "own": [*OWN_MODEL, *data, *saving("own")],
        "on own": [
            *data,
            "--nla-hf-model",
            folder / "own",
            "--nla-lora-rank",
            4,
            "--train-iters",
            6,
            "--lr",
            1e-2,
            *TP,
            *saving("on own"),
        ],
        "from own": [*data, "--nla-hf-model", folder / "on own"],
        "own, step 7": [
            *data,
            "--load",
            folder / "on own",
            "--train-iters",
            7,
            "--override-opt-param-scheduler",
        ],
        "another rank": [*sharded, *saving("whole"), "--nla-lora-rank", 8],
        "other targets": [*sharded, *saving("whole"), "--nla-lora-targets", "o_proj"],
        "late": [*data, *LORA, *saving("full")],
        "finetune": [*data, "--load", folder / "whole", "--finetune"],
        "no rank": [*tiny.flags, "--nla-lora-alpha", 8],
        "no such layer": [*tiny.flags, *LORA, "c_attn"],
        "FSDP": [*tiny.flags, *LORA, "--use-torch-fsdp2"],
        "killed": [*sharded, *saving("killed"), KILL_DURING_SECOND_SAVE],
    }
    return train_each(2, folder, commands, check=False)


def test_new_adapters_start_from_the_bases_own_loss(tiny, runs):
    expected = verbalizer_loss(tiny.model, tiny.data, "replace")
    assert runs["first"].logged("lm loss")[1] == pytest.approx(expected, rel=2e-6)


def test_a_checkpoint_holds_only_what_was_trained_and_names_its_base(tiny, folder, runs):
    for name, others in {"whole": set(), "ar": {"output_layer.weight"}}.items():
        entries = (
            FileSystemReader(folder / name / "iter_0000006").read_metadata().state_dict_metadata
        )
        tensors = {key for key, entry in entries.items() if hasattr(entry, "size")}
        of_model = {
            key.split("param.")[-1].split("exp_avg.")[-1].split("exp_avg_sq.")[-1]
            for key in tensors
        }
        assert {key for key in of_model if not key.startswith("adapters.")} == others
        assert json.loads((folder / name / "lora.json").read_text())["base"] == str(tiny.model)


def test_adapters_on_a_model_that_only_megatrons_flags_describe_merge_to_what_was_trained(runs):
    [merged], [unmerged] = (runs[n].logged("lm loss").values() for n in ("from own", "own, step 7"))
    assert merged == pytest.approx(unmerged, rel=1e-5)
    assert merged < runs["own"].logged("lm loss")[1] - 0.05


def test_a_killed_run_goes_on_with_the_same_losses_under_another_layout(tiny, folder, runs):
    assert "killed" not in runs
    moved = shutil.copytree(tiny.model, folder / "moved")
    flags = {"PP": [*PP, "--nla-adapter-base", moved], "DP": [*LORA, *tiny.flags]}
    commands = {
        name: [
            *["--nla-data", tiny.data, *STEPS, "--use-distributed-optimizer", *more],
            *["--save", shutil.copytree(folder / "killed", folder / name)],
        ]
        for name, more in flags.items()
    }
    rest = {step: loss for step, loss in runs["whole"].logged("lm loss").items() if step > 2}
    for name, run in train_each(2, folder, commands).items():
        assert run.logged("lm loss") == pytest.approx(rest, rel=1e-5), (name, run.error)
    assert open_model(folder / "PP").base.name == str(moved)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("another rank", "holds adapters of rank 4 and alpha 8 on q_proj, v_proj, up_proj"),
        ("other targets", "the flags say adapters of rank 4 and alpha 8 on o_proj"),
        ("late", "trains all weights"),
        ("finetune", "pass --nla-hf-model"),
        ("no rank", "need --nla-lora-rank"),
        ("no such layer", "'c_attn' is not one of this model's self_attn.q_proj"),
        ("FSDP", "--use-torch-fsdp2 cannot go with LoRA"),
    ],
)
def test_flags_that_contradict_the_run_or_the_model_are_refused(runs, name, cause):
    assert cause in runs[name].error


def test_a_run_is_a_model_for_each_command_and_for_peft(tiny, folder, runs):
    commands = {
        name: ["convert", folder / name, folder / f"{name} out"] for name in ("whole", "more", "ar")
    }
    commands["merge"] = ["convert", folder / "whole", folder / "merged", "--merge"]
    greedy = [f"{tiny.data}@[:4]", "--temperature=0", "--max-new-tokens=6"]
    for name in ("whole", "whole out", "merged"):
        commands[f"explain {name}"] = ["explain", folder / name, *greedy]
    for name in ("ar", "ar out"):
        commands[f"score {name}"] = ["score", folder / name, tiny.data]
    run_all(folder, 1, commands)

    # Each run that started from the adapter had, at its first step, the loss of the merged model.
    expected = verbalizer_loss(folder / "merged", tiny.data, "replace")
    assert expected < runs["first"].logged("lm loss")[1] - 0.1
    for name in ("more", "all weights"):
        assert runs[name].logged("lm loss")[1] == pytest.approx(expected, rel=1e-5)
    load_adapter(folder / "whole out", tiny.model).merge_and_unload().save_pretrained(
        folder / "merged"
    )
    assert verbalizer_loss(folder / "merged", tiny.data, "replace") == pytest.approx(
        expected, rel=1e-5
    )
    config = json.loads((folder / "more out" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"]) == (str(tiny.model), 6)

    said = [read_json_lines(folder / f"{name}.stdout") for name in commands if "explain" in name]
    assert said[0] == said[1] == said[2]
    [ours], [exported] = (read_json_lines(folder / f"score {n}.stdout") for n in ("ar", "ar out"))
    assert ours["mse"] == pytest.approx(exported["mse"], rel=1e-5)
    assert ours["mse"] < runs["ar"].logged("mse")[1]
