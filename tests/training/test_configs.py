from tests.launch import ROOT
from tests.training.runs import train_each

SMALLER = {
    "qwen2.5-7b": "",
    "llama-3.3-70b": "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2",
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
