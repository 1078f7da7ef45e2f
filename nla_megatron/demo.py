"""The whole job with nothing to supply: extract, train under torchrun, and generate."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow.parquet as pq

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.activations import open_activations
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar
from nla_megatron.errors import CheckFailed
from nla_megatron.extraction.extract import Corpus, extract
from nla_megatron.extraction.picking import Picking
from nla_megatron.prompts.templates import unwrap_explanation
from nla_megatron.prompts.tokenizing import Tokenizer
from nla_megatron.roles.verbalizer import Verbalizer
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.megatron_checkpoints import copy_hugging_face_files
from nla_megatron.weights.model_source import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 10
RANKS = 3  # the model has three K/V heads
STEPS, BATCH = 60, 16
DOCUMENTS = 300
TEMPLATE = "<concept>{injection_char}</concept>"
PICKING = Picking(
    positions_per_document=4,
    min_context=8,
    max_context=32,
    whole_words=True,
    label_tokens=3,
    nearest_first=True,
    held_out=0.1,
    id_column=None,
    seed=0,
)
EXAMPLES = 12
CLEARLY_LOWER = 0.8
"""The demo passes when the loss with true vectors is below this share of that with shuffled."""


def demo(folder: Path) -> None:
    """Run the demo, leaving its data, checkpoint and training log in `folder`."""
    _heading(f"1/4  Fetching {MODEL}")
    model = _without_chat_template(folder / "base")
    _heading(f"2/4  Extracting block {LAYER}'s activations on Python's reference manual")
    train, held_out = _extract(model, folder)
    _heading(f"3/4  Training with --nla-inject on {RANKS} ranks, tensor- and sequence-parallel")
    true, shuffled = _train(model, train, held_out, folder)
    _heading("4/4  Generating from held-out activations, in Megatron's inference engine")
    _show_examples(folder / "verbalizer", held_out)

    print(
        "\nThis toy task is not a full NLA: the model only learned to name the last words that"
        "\nwere read. A real verbalizer trains on explanations, with the same commands."
        f"\n\nHeld-out loss: {true:.2f} with the true vectors, {shuffled:.2f} with shuffled ones."
    )
    if not true < CLEARLY_LOWER * shuffled:
        raise CheckFailed("the true vectors are not clearly better, so they did not get through.")


def _heading(text: str) -> None:
    print(f"\n{text}", flush=True)


def _without_chat_template(folder: Path) -> Path:
    """The template's system prompt would triple the tokens that a step takes."""
    source = open_model(MODEL)
    assert source.hf_folder is not None
    folder.mkdir()
    copy_hugging_face_files(source.hf_folder, folder)
    (folder / "model.safetensors").symlink_to((source.hf_folder / "model.safetensors").resolve())
    tokenizer: Tokenizer = source.tokenizer
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


def _prose() -> Iterator[str]:
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    for text in dict.fromkeys(" ".join(part.split()) for part in paragraphs):
        words = text.split()
        if len(words) >= 20 and sum(map(str.isalpha, words)) > 0.75 * len(words):
            yield text


def _extract(model: Path, folder: Path) -> tuple[Path, Path]:
    text, data = folder / "text.txt", folder / "data"
    text.write_text("\n".join(list(_prose())[:DOCUMENTS]), encoding="utf-8")
    corpus = Corpus(
        paths=[str(text)], text_column="text", label_column=None, id_column=None, unit="line"
    )
    sidecar = Sidecar(injection_scale=1000.0, av_template=TEMPLATE)
    extract(open_model(model), [LAYER], corpus, PICKING, sidecar, data, Layout())
    return _without_tags(data / "av_sft.parquet"), _without_tags(data / "av_sft_held_out.parquet")


def _without_tags(file: Path) -> Path:
    """The tags around each response would double the tokens that a step takes."""
    columns, bare = pq.read_table(file).to_pydict(), file.with_stem(f"{file.stem}_bare")
    columns["response"] = list(map(unwrap_explanation, columns["response"]))
    write_activations(bare, [columns], load_sidecar(file))
    return bare


def _train(model: Path, train: Path, held_out: Path, folder: Path) -> tuple[float, float]:
    """Return the held-out loss with true vectors, and with shuffled ones."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(RANKS)]
    files = ["--nla-hf-model", model, "--nla-data", train, "--nla-valid-data", held_out]
    files += ["--save", folder / "verbalizer"]
    flags = f"""--nla-inject --nla-freeze-embeddings --tensor-model-parallel-size {RANKS}
    --sequence-parallel --micro-batch-size {BATCH} --train-iters {STEPS} --lr 1.5e-4
    --lr-warmup-iters 5 --min-lr 5e-5 --no-save-optim
    --eval-iters 6 --eval-interval {STEPS + 1}"""
    command = [*torchrun, "-m", "nla_megatron", "train", *map(str, files), *flags.split()]

    # Its progress goes to stderr, and the lines for scripts to stdout.
    if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
        raise CheckFailed("training failed, as it says above.")
    last = json.loads((folder / "verbalizer" / "metrics.jsonl").read_bytes().splitlines()[-1])
    return last["lm loss"], last["shuffled lm loss"]


def _show_examples(checkpoint: Path, held_out: Path) -> None:
    data = open_activations(held_out)
    rows = range(0, len(data), len(data) // EXAMPLES)[:EXAMPLES]
    vectors = [data.vectors(row)[0] for row in rows]
    with Verbalizer(checkpoint) as verbalizer:
        answers = verbalizer.explain(vectors, top_p=0.5, max_new_tokens=24, seed=0)
    print(
        f"\n{'the text, up to the activation':>44}   {'label (last word first)':26}the model says"
    )
    for row, answer in zip(rows, answers, strict=True):
        context = data.value("detokenized_text_truncated", row)[-41:]
        print(f"{'...' + context:>44}   {data.response(row):26}{' '.join(answer.split())}")
