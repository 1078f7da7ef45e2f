"""`Extractor`, `Verbalizer` and `Reconstructor`, from a script, a notebook and under torchrun."""

import json
import sys
from pathlib import Path

import pytest

from tests.launch import environment, python, torchrun
from tests.on_ranks import pytest_on_ranks
from tests.tiny import save_tiny_model, save_tiny_reconstructor, tiny_tokenizer_with_bos
from tests.verbalizers import save_verbalizer

PROGRAM = """
import json, torch
from nla_megatron import Extractor, Reconstructor, Verbalizer

with (
    Extractor({folder!r} + "/base", layer=2, dtype=torch.float32) as extractor,
    Verbalizer({folder!r} + "/av", dtype=torch.float32) as verbalizer,
    Reconstructor({folder!r} + "/ar", dtype=torch.float32) as reconstructor,
):
    read = extractor.extract("Hello")
    texts = verbalizer.explain(read.vectors, temperature=0, max_new_tokens=4)
    scores = reconstructor.score(texts, read.vectors)
print(json.dumps([texts, round(scores.fve, 3)]) + "\\n", end="", flush=True)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roles")
    for name in ("base", "bos", "no template"):
        save_tiny_model(folder / name, "qwen3")
    tiny_tokenizer_with_bos().save_pretrained(folder / "bos")
    (folder / "no template" / "chat_template.jinja").unlink()
    save_verbalizer(folder / "av")
    save_tiny_reconstructor(folder / "ar")
    (folder / "program.py").write_text(PROGRAM.format(folder=str(folder)))
    return folder


@pytest.fixture(scope="module")
def script(folder):
    return python(folder / "program.py", cold=True)


def without_progress_bars(text):
    """A busy machine makes any work long."""
    return [line for line in text.splitlines() if line and "%|" not in line]


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_roles_equal_hugging_face(ranks, folder, pytestconfig):
    pytest_on_ranks(ranks, Path(__file__).with_name("roles_on_ranks.py"), folder, pytestconfig)


DROPPED = """
import gc, sys, weakref, torch
from nla_megatron import Extractor, Reconstructor, Verbalizer

models = weakref.WeakSet()
torch.nn.modules.module.register_module_module_registration_hook(
    lambda parent, name, child: models.add(parent) if name == "decoder" else None
)
gc.disable()
vectors = Extractor(sys.argv[1] + "/base", layer=2).extract("Hi").vectors
print(len(models))
texts = Verbalizer(sys.argv[1] + "/av").explain(vectors, max_new_tokens=2)
print(len(models))
kept = Reconstructor(sys.argv[1] + "/ar")
print(len(models))
"""


def test_a_dropped_role_frees_its_model_at_once(folder):
    assert python("-c", DROPPED, folder).stdout.split() == ["0", "0", "1"]


def test_a_script_prints_nothing_but_its_own_output(script):
    texts, _ = json.loads(script.stdout)
    assert (len(texts), without_progress_bars(script.stderr)) == (5, [])


def test_under_torchrun_every_rank_gets_all_results_and_nothing_else_is_printed(folder, script):
    done = torchrun(2, folder / "program.py")
    assert (done.stdout, without_progress_bars(done.stderr)) == (2 * script.stdout, [])


def test_a_notebook_gets_the_scripts_results_and_shows_nothing_else(folder, script):
    kernels = pytest.importorskip("jupyter_client.manager")
    manager, shown = kernels.KernelManager(ip=str(folder / "kernel"), transport="ipc"), []
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(env=environment())
    client = manager.client()
    try:
        client.start_channels()
        cell = (folder / "program.py").read_text()
        reply = client.execute_interactive(cell, timeout=600, output_hook=shown.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    printed = "".join(m["content"]["text"] for m in shown if m["msg_type"] == "stream")
    assert without_progress_bars(printed) == script.stdout.splitlines()
