"""One pair for several layers, through every command, beside Hugging Face and plain arithmetic."""

import json
import random
import re

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from nla_megatron import Client, InputError, load_sidecar
from nla_megatron.data.report_file import read_report
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.prompts.templates import ar_prompt
from tests.commands import read_json_lines, run_all, run_here
from tests.labelling.service import ASK, TEXT, serving
from tests.launch import python
from tests.reference import block_output, load_reference
from tests.serving.servers import running
from tests.tiny import WIDTH, save_tiny_model
from tests.training.runs import train_each
from tests.verbalizers import Reference, chat

LAYERS, TEMPLATE = (0, 2), "Block {layer:02d}: <c>{injection_char}</c> is"
ROLES = """
import json, sys, numpy as np, pandas as pd
from nla_megatron import NLA, InputError, Reconstructor, Verbalizer
folder = sys.argv[1]
rows = pd.read_parquet(f"{folder}/data/layer-2/av_sft_held_out.parquet")
vectors = np.stack(rows.activation_vector)
av, ar, found = Verbalizer(f"{folder}/av"), Reconstructor(f"{folder}/ar"), {}
for layer in (0, 2, 1, None):
    try:
        said = av.explain(vectors[:3], layer=layer, temperature=0, max_new_tokens=4)
        found[layer] = said, ar.score(said, vectors[:3], layer=layer).cosine.tolist()
    except InputError as error:
        found[layer] = str(error)
read = NLA(f"{folder}/av", f"{folder}/ar", layer=0).read("abc", max_new_tokens=1)
print(json.dumps(found | {"read": read.to_pandas().layer.tolist()}))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    model = save_tiny_model(folder / "model", "qwen2", initializer_range=0.4)
    draw = random.Random(0)
    (folder / "text.txt").write_text(
        "\n".join("".join(draw.choices("abc", k=12)) for _ in range(60))
    )
    extract = ["extract", model, folder / "text.txt", "--output", folder / "data", "--held-out=0.3"]
    extract += [
        "--nla-extract-layer=0,2",
        "--positions-per-document=2",
        "--prompt-template",
        TEMPLATE,
    ]
    run_all(folder, 1, {"extract": extract})
    steps = ["--nla-hf-model", model, "--train-iters", 2, "--global-batch-size", 8]
    halves = {
        half: [
            *steps,
            "--nla-data",
            folder / "data" / f"{half}_sft.parquet",
            "--save",
            folder / half,
        ]
        for half in ("av", "ar")
    }
    halves["ar"] += ["--nla-lora-rank", 2]
    assert [run.error for run in train_each(1, folder, halves).values()] == [None, None]

    av, ar, held_out = folder / "av", folder / "ar", folder / "data/layer-0/av_sft_held_out.parquet"
    greedy = ["--temperature=0", "--max-new-tokens=4"]
    rl = ["rl", "--nla-verbalizer", av, "--nla-reconstructor", ar, "--save", folder / "run"]
    rl += ["--nla-data", folder / "data/av_sft.parquet", "--nla-lora-rank=2", "--train-iters=1"]
    commands = {
        "av": ["convert", av, folder / "av export"],
        "ar": ["convert", ar, folder / "ar export", "--merge"],
        "explain": ["explain", av, held_out, "--reconstructor", ar, *greedy],
        "text": ["explain", av, "--text=abc", "--nla-extract-layer=2", "--reconstructor", ar],
        "score": ["score", ar, held_out],
        "evaluate": ["evaluate", held_out, "--verbalizer", av, "--reconstructor", ar, *greedy],
        "labels": ["evaluate", held_out, "--reconstructor", ar],
        "rl": [*rl, "--global-batch-size=2", "--nla-max-new-tokens=2"],
    }
    commands["text"] += greedy
    commands["evaluate"] += ["--output", folder / "report"]
    commands["labels"] += ["--output", folder / "report on labels"]
    run_all(folder, 1, commands)
    return folder


def variance_within_layers(rows):
    vectors = F.normalize(torch.tensor(np.stack(rows.activation_vector)).double()) * WIDTH**0.5
    frame = pd.DataFrame(vectors.numpy())
    return (
        (frame - frame.groupby(rows.activation_layer.values).transform("mean")).pow(2).values.mean()
    )


def their_results(folder, rows, layer):
    """Return Hugging Face's greedy explanations of some rows, told `layer`, and their cosines."""
    reference, vectors = Reference(folder / "av export"), np.stack(rows.activation_vector)
    prompt = chat(f"Block 0{layer}: <c><INJECT></c> is")
    said = [reference.text(prompt, [vector], new=4).strip() for vector in vectors]
    return said, their_cosines(folder, said, vectors, layer)


def their_cosines(folder, said, vectors, layer):
    model, export = load_reference(folder / "ar export"), folder / "ar export"
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    texts = (
        f"[Layer {layer}] Summary of the following text: <text>{x}</text> <summary>" for x in said
    )
    states = torch.stack([block_output(model, tokenizer.encode(text), 2)[-1] for text in texts])
    head = load_file(export / "value_head.safetensors")["weight"]
    return F.cosine_similarity(states @ head.T, torch.tensor(vectors)).tolist()


def test_extract_writes_one_set_of_files_whose_prompts_name_each_rows_layer(folder):
    av, ar = (pd.read_parquet(folder / "data" / f"{half}_sft.parquet") for half in ("av", "ar"))
    assert av.activation_layer.value_counts().to_dict() == dict.fromkeys(LAYERS, len(av) // 2)
    model = load_reference(folder / "model")
    for row, prompt in list(zip(av.itertuples(), ar.prompt, strict=True))[::17]:
        layer = row.activation_layer
        assert row.prompt[0]["content"] == f"Block 0{layer}: <c><INJECT></c> is"
        assert prompt.startswith(f"[Layer {layer}] Summary")
        wanted = block_output(model, row.token_ids.tolist(), layer)[-1]
        assert np.allclose(row.activation_vector, wanted, atol=1e-4)
    sidecar = load_sidecar(folder / "data" / "ar_sft.parquet")
    assert (sidecar.layers, sidecar.extract_layer) == (LAYERS, None)
    assert sidecar.fve_baseline == pytest.approx(variance_within_layers(ar))


def test_label_asks_once_for_each_text_and_keeps_each_rows_layer(folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    with serving() as service:
        flags = ["--labeller=big", f"--api-base={service.url}", f"--instruction={ASK}"]
        run_here("label", folder / "data", "--output", out := folder / "labelled", *flags)
    rows = pd.read_parquet(out / "ar_sft.parquet")
    assert len(service.calls) == len({call["text"] for call in service.calls})
    wanted = rows.activation_layer.map("[Layer {}] Summary of the following text: ".format)
    assert rows.prompt.equals(wanted + rows[TEXT].map("<text>about [{}]</text> <summary>".format))
    assert set(rows.activation_layer) == set(LAYERS)
    baseline = load_sidecar(out / "ar_sft.parquet").fve_baseline
    assert baseline == pytest.approx(variance_within_layers(rows))


def test_the_commands_tell_the_pair_the_layer_of_their_file_or_flag(folder):
    rows = pd.read_parquet(folder / "data/layer-0/av_sft_held_out.parquet")[:4]
    said, cosines = their_results(folder, rows, 0)
    found = read_json_lines(folder / "explain.stdout")[:4]
    assert [record["explanation"] for record in found] == said
    assert [record["cosine"] for record in found] == pytest.approx(cosines, abs=1e-4)
    vectors = np.stack(rows.activation_vector)
    assert their_cosines(folder, said, vectors, 2) != pytest.approx(cosines, abs=1e-3)
    assert pd.read_parquet(folder / "report/rows.parquet").explanation[:4].tolist() == said
    assert read_json_lines(folder / "score.stdout")[-1]["reconstructor"]["layer"] == 0

    states = block_output(
        load_reference(folder / "model"), Reference(folder / "av export").ids("abc"), 2
    )
    said, cosines = their_results(folder, pd.DataFrame({"activation_vector": [*states.numpy()]}), 2)
    found = read_json_lines(folder / "text.stdout")
    assert [record["cosine"] for record in found] == pytest.approx(cosines, abs=1e-4)


def test_evaluate_scores_the_pair_again_with_both_halves_told_the_wrong_layer(folder):
    rows = pd.read_parquet(folder / "data/layer-0/av_sft_held_out.parquet")
    said, cosines = their_results(folder, rows, 2)
    errors, table = 2 * (1 - np.array(cosines)), pd.read_parquet(folder / "report/rows.parquet")
    assert table.wrong_layer_mse.tolist() == pytest.approx(errors, abs=1e-4)
    assert said != table.explanation.tolist()

    report, usual = read_report(folder / "report"), ~table.outlier.values
    wanted = 1 - errors[usual].mean() / variance_within_layers(rows[usual])
    assert report.figures["wrong_layer_fve"].value == pytest.approx(wanted, abs=1e-3)
    gap = report.figures["fve"].value - wanted
    assert report.figures["fve_over_wrong_layer"].value == pytest.approx(gap, abs=1e-3)
    assert any("told the wrong block" in sentence for sentence in report.summary)


def test_without_a_verbalizer_only_the_reconstructor_is_told_the_wrong_layer(folder):
    rows = pd.read_parquet(folder / "data/layer-0/av_sft_held_out.parquet")
    table = pd.read_parquet(folder / "report on labels/rows.parquet")
    cosines = their_cosines(folder, table.explanation, np.stack(rows.activation_vector), 2)
    assert table.wrong_layer_mse.tolist() == pytest.approx(2 * (1 - np.array(cosines)), abs=1e-4)


@pytest.mark.parametrize(
    ("layers", "told", "wrong"),
    [((0, 5, 20), 5, 20), ((0, 5, 20), 20, 0), ((5,), 5, None), (None, 5, None)],
)
def test_the_wrong_layer_is_the_farthest_that_the_pair_reads(layers, told, wrong):
    assert Sidecar(kind="model", layers=layers, extract_layer=told).farthest_layer == wrong


def test_the_roles_take_the_layer_at_each_call_and_never_guess_it(folder):
    found = json.loads(python("-c", ROLES, folder).stdout.splitlines()[-1])
    rows = pd.read_parquet(folder / "data/layer-2/av_sft_held_out.parquet")[:3]
    for layer in LAYERS:
        said, cosines = their_results(folder, rows, layer)
        assert found[str(layer)] == [said, pytest.approx(cosines, abs=1e-4)]
    assert found["0"] != found["2"] and found["read"] == [0, 0, 0]
    assert "reads the blocks 0, 2, and not 1" in found["1"]
    assert "must be told which" in found["null"]


def test_a_server_explains_the_layer_that_it_was_started_for(folder):
    rows = pd.read_parquet(folder / "data/layer-2/av_sft_held_out.parquet")[:3]
    flags = ["--nla-extract-layer=2", "--nla-fp32"]
    with running(folder, "serve", folder / "av", *flags, cold=False) as server:
        vectors = np.stack(rows.activation_vector)
        said = Client(server.url).explain(vectors, temperature=0, max_new_tokens=4)
    assert said == their_results(folder, rows, 2)[0]


def test_rl_scores_each_layer_against_its_own_mean(folder):
    rows = pd.read_parquet(folder / "data/av_sft_held_out.parquet")
    samples = pd.DataFrame(read_json_lines(folder / "run/samples/step_0000000.jsonl"))
    fves = []
    for layer, own in rows.iloc[samples.row].reset_index().groupby("activation_layer"):
        said, vectors = samples.explanation[own.index], np.stack(own.activation_vector)
        errors = 2 * (1 - np.array(their_cosines(folder, said, vectors, layer)))
        fves.append(1 - errors.mean() / variance_within_layers(own))
    start = read_json_lines(folder / "run/held_out.jsonl")[0]
    assert len(fves) == 2 and start["frozen_fve"] == pytest.approx(np.mean(fves), rel=1e-3)
    assert load_sidecar(folder / "run/reconstructor").layers == LAYERS


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("explain av data/av_sft.parquet", "mixes the vectors of several blocks"),
        ("explain av --text=abc", "Pass --nla-extract-layer"),
        ("explain av --text=abc --nla-extract-layer=1", "reads the blocks 0, 2, and not 1"),
        (
            "rl --nla-verbalizer av --nla-reconstructor ar --save other "
            "--nla-data data/layer-0/av_sft_held_out.parquet",
            re.escape("The layer is (0, 2) for the verbalizer av, 0 for"),
        ),
        (
            "extract model text.txt --output other --nla-extract-layer=0,2 "
            "--prompt-template={layer}{injection_char}.",
            "has {layer} next to the vector",
        ),
    ],
)
def test_a_layer_that_is_missing_or_wrong_is_refused(command, cause, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match=cause):
        run_here(*command.split())


def test_without_a_list_of_layers_the_field_is_only_text(tmp_path):
    save_sidecar(
        Sidecar(kind="model", extract_layer=3, ar_template="{layer} {explanation}"), tmp_path
    )
    assert ar_prompt("x", load_sidecar(tmp_path)) == "{layer} x"
