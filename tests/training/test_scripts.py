"""`--nla-inject` on scripts that know nothing of it."""

from pathlib import Path

import pytest
import torch

from nla_megatron import load_sidecar
from tests.launch import python, torchrun
from tests.training.expected import verbalizer_loss
from tests.training.runs import Run

SCRIPT = Path(__file__).with_name("plain_pretrain.py")
STEPS = """--micro-batch-size 4 --global-batch-size 32 --train-iters 3 --lr 3e-3 --log-interval 1
--num-workers 0""".split()
OWN_MODEL = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16
--max-position-embeddings 16 --tokenizer-type NullTokenizer --vocab-size 50 --eval-iters 0
--transformer-impl local --no-persist-layer-norm --no-gradient-accumulation-fusion
--no-masked-softmax-fusion --no-create-attention-mask-in-dataloader""".split()

# The least that lets the script run from Megatron's wheel on this machine, with no plugin.
BARE = """
import runpy, sys
from nla_megatron.compat import devices, repairs
devices.prepare_machine()
repairs.repair_pretrain()
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""

WITH_MODEL_PROVIDER = """
def build(pre_process, post_process, pg_collection, **unused):
    return config.model.get_builder_cls()(config.model).build_model(pg_collection)

pretrain = partial(pretrain, model_provider=build)
"""


def check_trained(done, tiny, mode):
    losses = Run(done.stdout).logged("lm loss")
    assert losses[1] == pytest.approx(verbalizer_loss(tiny.model, tiny.data, mode), rel=2e-6)
    assert losses[3] < losses[1]


def test_the_launcher_injects_into_an_unmodified_script(tiny, tmp_path):
    flags = ["--tensor-model-parallel-size", 2, "--sequence-parallel", "--save", tmp_path / "out"]
    flags += ["--save-interval", 3, "--nla-valid-data", tiny.data, "--eval-iters", 1]
    done = torchrun(2, "-m", "nla_megatron", SCRIPT, *tiny.flags, *STEPS, *flags)
    check_trained(done, tiny, "replace")
    assert Run(done.stdout).evaluated("shuffled gap")
    assert load_sidecar(tmp_path / "out").injection_scale == 5
    assert done.stderr.count("runs on CPU") == (not torch.cuda.is_available())


def test_an_unmodified_script_trains_saves_and_resumes_adapters(tiny, tmp_path):
    command = ["-m", "nla_megatron", SCRIPT, *tiny.flags, *STEPS, "--nla-lora-rank", 4]
    whole = torchrun(1, *command, "--save", tmp_path, "--save-interval", 1)
    check_trained(whole, tiny, "replace")
    resumed = Run(torchrun(1, *command, "--load", tmp_path, "--ckpt-step", 1).stdout)
    losses = Run(whole.stdout).logged("lm loss")
    assert resumed.logged("lm loss") == pytest.approx({2: losses[2], 3: losses[3]}, rel=1e-6)
    serving = python("-m", "nla_megatron", SCRIPT, "--nla-inject", "--load", tmp_path, check=False)
    assert "holds only adapters" in serving.stderr


def test_install_works_after_the_imports_and_with_a_model_provider(tiny, tmp_path):
    main = 'if __name__ == "__main__":\n'
    script = tmp_path / "script.py"
    line = "import nla_megatron; nla_megatron.install()\n"
    script.write_text(SCRIPT.read_text().replace(main, line + WITH_MODEL_PROVIDER + main))
    check_trained(
        torchrun(1, script, *tiny.flags, *STEPS, "--nla-mode", "add", cold=True), tiny, "add"
    )


def test_without_the_flag_a_script_trains_exactly_as_before(tmp_path):
    (tmp_path / "bare.py").write_text(BARE)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    flags = [SCRIPT, *STEPS, *OWN_MODEL, "--distributed-backend", backend]
    before = Run(torchrun(1, tmp_path / "bare.py", *flags).stdout).logged("lm loss")
    after = Run(torchrun(1, "-m", "nla_megatron", *flags).stdout).logged("lm loss")
    assert len(before) == 3
    assert after == before


def test_our_other_flags_without_nla_inject_are_an_error(tiny):
    done = python("-m", "nla_megatron", SCRIPT, "--nla-data", tiny.data, check=False)
    assert done.returncode == 1
    assert "--nla-data has no effect without --nla-inject" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_script_of_an_unsupported_megatron_is_refused_with_both_versions(tmp_path):
    core = tmp_path / "megatron" / "core"
    core.mkdir(parents=True)
    (core / "__init__.py").touch()
    (core / "package_info.py").write_text("MAJOR, MINOR = 0, 12")
    (tmp_path / "pretrain_gpt.py").touch()
    done = python(
        "-m", "nla_megatron", tmp_path / "pretrain_gpt.py", "--nla-inject", check=False, cold=True
    )
    assert f"needs Megatron 0.19 or 0.20 or 0.21, but {core} is 0.12" in done.stderr
