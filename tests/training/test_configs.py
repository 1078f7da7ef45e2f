import shlex
from itertools import pairwise

from nla_megatron.making.recipe import Recipe
from tests.launch import ROOT
from tests.training.runs import train_each

SMALLER = {
    "qwen2.5-7b": "",
    "llama-3.3-70b": "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2",
    "smollm2-135m": "--lr-warmup-iters 1 --nla-lora-rank 4",
}


def test_each_recipe_trains_evaluates_and_saves_at_reduced_size(tiny, tmp_path):
    short = "--micro-batch-size 2 --global-batch-size 8 --train-iters 3 --eval-interval 2".split()
    commands = {}
    for recipe in set((ROOT / "configs").iterdir()) - set((ROOT / "configs").glob("rl-*")):
        flags = [*tiny.flags, *short, *SMALLER[recipe.stem].split()]
        commands[recipe.stem] = [f"@{recipe}", *flags, "--save", tmp_path / recipe.stem]
    runs = train_each(4, tmp_path, commands)
    for name in SMALLER:
        assert list(runs[name].logged("lm loss")) == [1, 2, 3], runs[name].error
        assert runs[name].evaluated("shuffled gap")
        assert (tmp_path / name / "iter_0000003" / ".metadata").exists()


def test_the_small_models_recipes_have_makes_defaults():
    fields = {
        "smollm2-135m": {
            "--nla-lora-rank": "lora_rank",
            "--global-batch-size": "train_batch",
            "--lr": "train_verbalizer_lr",
        },
        "rl-135m-lora": {
            "--lr": "rl_verbalizer_lr",
            "--nla-reconstructor-lr": "rl_reconstructor_lr",
            "--lr-decay-style": "rl_schedule",
            "--global-batch-size": "rl_batch",
            "--nla-group-size": "group_size",
            "--nla-kl-coef": "kl_weight",
            "--nla-unsupported-penalty": "unsupported_penalty",
        },
    }
    for name, flags in fields.items():
        words = shlex.split((ROOT / "configs" / f"{name}.flags").read_text(), comments=True)
        for flag, field in flags.items():
            default = getattr(Recipe(), field)
            assert type(default)(dict(pairwise(words))[flag]) == default, (name, flag)
