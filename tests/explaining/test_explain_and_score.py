"""The two commands share their models, their Hugging Face twins and their launches."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.templates import Explanation, unwrap_explanation
from tests.commands import TP_SP_PP, read_json_lines, run_all, run_here
from tests.reference import block_output, load_reference
from tests.tiny import (
    AR_TEMPLATE,
    HEAD,
    WIDTH,
    save_tiny_model,
    save_tiny_reconstructor,
    tiny_sidecar,
    tiny_tokenizer,
    tiny_vectors,
)

LAYER, ROWS, NEW_TOKENS = 2, 300, 6
TEXT = "A <b>é\n!"
VECTORS = tiny_vectors(ROWS) + 0.5
LABELS = [f"{'very ' * (row % 7)}{{good}} {row}" for row in range(ROWS)]
GREEDY = ["--temperature=0", f"--max-new-tokens={NEW_TOKENS}"]
SAMPLED = [f"--max-new-tokens={NEW_TOKENS}", "--top-p=0.9"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A base model, a verbalizer and a reconstructor, all different, and files to give them."""
    root = tmp_path_factory.mktemp("explain")
    save_tiny_model(root / "base", "qwen3")
    save_tiny_model(root / "av", "qwen2")
    save_sidecar(tiny_sidecar(kind="model", role="av", base_model=str(root / "base")), root / "av")
    save_tiny_reconstructor(root / "ar")
    save_tiny_reconstructor(root / "short-ar", positions=22)

    columns = {
        "explanation": LABELS,
        "response": [f"<explanation>\n{label}\n</explanation>" for label in LABELS],
        "prompt": [AR_TEMPLATE.replace("{explanation}", label) for label in LABELS],
    }
    for name, texts in columns.items():
        batch = {VECTOR: VECTORS, name: texts}
        write_activations(root / f"{name}.parquet", [batch], Sidecar(extract_layer=LAYER))
    write_activations(root / "block-1.parquet", [batch], Sidecar(extract_layer=1))
    odd = {VECTOR: VECTORS[:6] * np.float32([[1], [0], [100], [1], [1], [1]])}
    odd["prompt"] = [AR_TEMPLATE.replace("{explanation}", "it says <INJECT>")] * 6
    write_activations(root / "odd.parquet", [odd], Sidecar(base_model="org/other", stage="ar_sft"))
    np.save(root / "vectors.npy", VECTORS[:6])
    tensors = {"refusal": VECTORS[10], "W_dec": VECTORS[11:13], "bias": VECTORS[0, :1]}
    save_file(tensors, root / "directions.safetensors")
    (root / "chat.json").write_text('[{"role": "user", "content": "Hi"}]')
    (root / "raw.yaml").write_text("extraction:\n  mse_scale: raw\n")
    return root


def shared_commands(root, tag, *flags):
    def to(name):
        return ["--output", root / f"{name}{tag}.jsonl", *flags]

    explain = ["explain", root / "av", "--reconstructor", root / "ar"]
    page = ["--html", root / f"text{tag}.html"]
    return {
        f"scores{tag}": ["score", root / "ar", root / "explanation.parquet", *to("scores")],
        f"text{tag}": [*explain, "--text", TEXT, *page, *GREEDY, *to("text")],
        f"sampled{tag}": ["explain", root / "av", root / "vectors.npy", *SAMPLED, *flags],
    }


@pytest.fixture(scope="module")
def one_rank(root):
    explain, score = ["explain", root / "av"], ["score", root / "ar"]
    scored = ["--reconstructor", root / "ar", "--output", root / "file.jsonl"]
    commands = shared_commands(root, "") | {
        "file": [*explain, f"{root}/vectors.npy", *GREEDY, *scored],
        "odd": [*explain, root / "odd.parquet", *GREEDY],
        "quoting": [*score, root / "odd.parquet"],
        "rescored": [*score, root / "file.jsonl"],
        "chat": [*explain, "--chat", root / "chat.json", *GREEDY, "--output", root / "chat.jsonl"],
        "slice": [*explain, f"{root}/vectors.npy@[4:]", *SAMPLED],
        "raw": [*score, root / "explanation.parquet", "--nla-sidecar", root / "raw.yaml"],
    }
    page = ["--reconstructor", root / "ar", "--html", root / "samples.html", "--samples=3"]
    directions = [*explain, root / "directions.safetensors", "--directions", *GREEDY, *scored[:2]]
    around = ["--around", root / "odd.parquet", "--around-rows=2", "--strength=0.5"]
    commands |= {
        "samples": [*explain, root / "vectors.npy", *SAMPLED, "--samples=3"],
        "samples-slice": [*explain, f"{root}/vectors.npy@[4:]", *SAMPLED, "--samples=3"],
        "samples-page": [*explain, "--text=Hi", *SAMPLED, *page],
        "directions": [*directions, *around, "--output", root / "directions.jsonl"],
    }
    commands |= {n: [*score, root / f"{n}.parquet"] for n in ("response", "prompt", "block-1")}
    # This reconstructor has no room for an explanation. It fails, so it goes last.
    too_long = ["--reconstructor", root / "short-ar", "--output", root / "kept.jsonl"]
    commands["kept"] = [*explain, root / "vectors.npy", "--max-new-tokens=20", *too_long]
    result = run_all(root, 1, commands, check=False)
    assert (root / "kept.stdout").exists(), result.stderr
    return result


@pytest.fixture(scope="module")
def four_ranks(root):
    commands = shared_commands(root, "-tp-sp-pp", *TP_SP_PP) | shared_commands(root, "-dp")
    return run_all(root, 4, commands)


@pytest.fixture(scope="module")
def twin(root):
    """The three models in Hugging Face."""
    base, av, ar = (load_reference(root / name) for name in ("base", "av", "ar"))
    tokenizer = tiny_tokenizer()
    prompt = torch.tensor([tokenizer.encode("<s>user\n<c>ω</c> is</s><s>assistant\n")])

    @torch.no_grad()
    def verbalize(vector):
        embeddings = av.get_input_embeddings()(prompt)
        embeddings[prompt == tokenizer.encode("ω")[0]] = 5 * vector / vector.norm()
        ids = av.generate(inputs_embeds=embeddings, do_sample=False, max_new_tokens=NEW_TOKENS)
        return unwrap_explanation(tokenizer.decode(ids[0], skip_special_tokens=True))

    def reconstruct(texts):
        prompts = [tokenizer.encode(f"<t>{text}</t> means") for text in texts]
        return np.stack([HEAD @ block_output(ar, ids, LAYER)[-1] for ids in prompts])

    return SimpleNamespace(
        read=lambda text: block_output(base, tokenizer.encode(text), LAYER),
        verbalize=verbalize,
        reconstruct=reconstruct,
        predictions=reconstruct(LABELS),
    )


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def column(records, name):
    return [record[name] for record in records]


def assert_scored_as(records, predictions, vectors):
    cosines = (unit(predictions) * unit(vectors)).sum(1)
    np.testing.assert_allclose(column(records, "cosine"), cosines, atol=1e-4)
    others = ((unit(vectors) @ unit(predictions).T).sum(1) - cosines) / (len(cosines) - 1)
    np.testing.assert_allclose(column(records, "shuffled_cosine"), others, atol=1e-4)
    np.testing.assert_allclose(column(records, "mse"), 2 * (1 - cosines), atol=1e-4)


def printed(root, name):
    """Return a command's summary, less the names of its files."""
    (found,) = read_json_lines(root / f"{name}.stdout")
    return {key: value for key, value in found.items() if not isinstance(value, dict)}


def summary(predictions, vectors):
    errors = ((predictions[:, None] - vectors[None]) ** 2).mean(-1)
    variance, true = vectors.var(0).mean(), np.eye(len(vectors), dtype=bool)
    figures = {
        "cosine": (unit(predictions) * unit(vectors)).sum(1).mean(),
        "shuffled_cosine": (unit(predictions) @ unit(vectors).T)[~true].mean(),
        "mse": errors[true].mean(),
        "fve": 1 - errors[true].mean() / variance,
        "shuffled_fve": 1 - errors[~true].mean() / variance,
    }
    exact = {"format_version": 1, "rows": len(vectors), "cut_off": 0, "empty": 0}
    return exact | {name: pytest.approx(x, rel=1e-4, abs=1e-5) for name, x in figures.items()}


@pytest.mark.parametrize("tag", ["", "-tp-sp-pp", "-dp"])
def test_scores_equal_hugging_faces(root, twin, one_rank, four_ranks, tag):
    records = read_json_lines(root / f"scores{tag}.jsonl")
    assert column(records, "row") == list(range(ROWS))
    assert_scored_as(records, twin.predictions, VECTORS)
    wanted = summary(unit(twin.predictions) * WIDTH**0.5, unit(VECTORS) * WIDTH**0.5)
    assert printed(root, f"scores{tag}") == wanted


@pytest.mark.parametrize("name", ["response", "prompt"])
def test_either_halfs_training_file_scores_as_its_explanations_do(root, one_rank, name):
    assert printed(root, name) == printed(root, "scores")


def test_a_raw_mse_scale_leaves_the_vectors_as_they_are(root, twin, one_rank):
    assert printed(root, "raw") == summary(twin.predictions, VECTORS)


def test_vectors_of_another_block_are_scored_with_a_warning(root, one_rank):
    assert one_rank.stderr.count("warning: the vectors are from block") == 1
    assert f"from block 1, but {root / 'ar'} is for 2" in one_rank.stderr


def test_a_files_vectors_are_explained_and_scored_as_in_hugging_face(root, twin, one_rank):
    records = read_json_lines(root / "file.jsonl")
    texts = [twin.verbalize(vector) for vector in torch.tensor(VECTORS[:6])]
    assert len(set(texts)) > 1
    assert column(records, "explanation") == texts
    assert_scored_as(records, twin.reconstruct(texts), VECTORS[:6])
    np.testing.assert_array_equal(np.float32(column(records, VECTOR)), VECTORS[:6])


def test_score_reads_what_explain_wrote(root, one_rank):
    (rescored,) = read_json_lines(root / "rescored.stdout")
    errors = column(read_json_lines(root / "file.jsonl"), "mse")
    assert rescored["mse"] == pytest.approx(np.mean(errors))


def test_a_score_counts_what_was_cut_off_and_names_where_it_came_from(root, one_rank):
    (found,) = read_json_lines(root / "rescored.stdout")
    assert (
        found["cut_off"]
        == column(read_json_lines(root / "file.jsonl"), "status").count("cut_off")
        > 0
    )
    assert found["reconstructor"] == {
        "model": str(root / "ar"),
        "layer": 2,
        "mse_scale": WIDTH**0.5,
    }
    settings = {"model": str(root / "av"), "temperature": 0, "max_new_tokens": NEW_TOKENS}
    assert found["verbalizer"].items() >= (settings | {"injection_scale": 5}).items()
    assert read_json_lines(root / "scores.stdout")[0]["vectors"]["layer"] == LAYER


@pytest.mark.parametrize(
    ("answer", "ended", "text", "status"),
    [
        ("<explanation", False, "", "cut_off"),
        ("<", False, "", "cut_off"),
        ("<explanation>\nA cat\n</expl", False, "A cat", "cut_off"),
        ("<explanation>\n1 < 2", False, "1 < 2", "cut_off"),
        ("<explanation>\nA cat\n</explanation>", False, "A cat", "complete"),
        ("The sign <", True, "The sign <", "complete"),
        ("<explanation>\n</explanation>", True, "", "empty"),
    ],
)
def test_an_explanation_says_whether_it_is_whole_and_has_no_broken_tag(answer, ended, text, status):
    assert Explanation.of(answer, ended=ended) == Explanation(text, status)


def test_a_chat_is_read_through_the_base_models_template(root, twin, one_rank):
    records, text = read_json_lines(root / "chat.jsonl"), "<s>user\nHi</s>"
    assert "".join(column(records, "token")) == text
    np.testing.assert_allclose(column(records, VECTOR), twin.read(text), atol=1e-4)


@pytest.mark.parametrize("tag", ["", "-tp-sp-pp", "-dp"])
def test_a_text_is_read_by_the_base_model_at_block_k(root, twin, one_rank, four_ranks, tag):
    records, vectors = read_json_lines(root / f"text{tag}.jsonl"), twin.read(TEXT)
    assert column(records, "token") == ["A", " ", "<", "b", ">", "", "é", "\n", "!"]
    np.testing.assert_allclose(column(records, VECTOR), vectors, atol=1e-4)
    texts = [twin.verbalize(vector) for vector in vectors]
    assert column(records, "explanation") == texts
    assert_scored_as(records, twin.reconstruct(texts), vectors.numpy())
    page = (root / f"text{tag}.html").read_text("utf-8")
    assert all(f"cosine {record['cosine']:.3f}" in page for record in records)


@pytest.mark.parametrize("tag", ["", "-tp-sp-pp"])
def test_one_model_is_in_memory_at_a_time(root, one_rank, four_ranks, tag):
    assert (root / f"text{tag}.models").read_text() == "1"


def test_a_sampled_explanation_does_not_depend_on_layout_or_slice(root, one_rank, four_ranks):
    records = read_json_lines(root / "sampled.stdout")
    assert set(records[0]) == {"format_version", "row", "explanation", "status"}
    greedy = column(read_json_lines(root / "file.jsonl"), "explanation")
    assert column(records, "explanation") != greedy
    assert read_json_lines(root / "slice.stdout") == records[4:]
    for tag in ("-tp-sp-pp", "-dp"):
        assert read_json_lines(root / f"sampled{tag}.stdout") == records


def test_a_texts_first_token_is_flagged_and_kept_out_of_its_summary(root, one_rank):
    first, *rest = read_json_lines(root / "text.jsonl")
    summary = load_sidecar(root / "text.jsonl").provenance["summary"]
    assert (first["outlier"], summary["outliers"]) == (True, 1)
    assert not any("outlier" in record for record in rest)
    assert summary["cosine"] == pytest.approx(np.mean(column(rest, "cosine")), abs=1e-6)


def test_another_subject_a_zero_vector_and_a_huge_one_are_pointed_out(root, one_rank):
    assert f"the vectors are from org/other, but {root}/av reads {root}/base" in one_rank.stderr
    assert "odd.parquet, row 1: its vector is zero" in one_rank.stderr
    flags = [record.get("outlier", False) for record in read_json_lines(root / "odd.stdout")]
    assert flags == [False, True, True, False, False, False]


def test_a_reconstructors_file_is_scored_though_a_label_quotes_the_marker(root, one_rank):
    assert read_json_lines(root / "quoting.stdout")[0]["rows"] == 6


def test_samples_of_a_vector_differ_and_are_the_same_in_any_slice(root, one_rank):
    records = read_json_lines(root / "samples.stdout")
    assert [(r["row"], r["sample"]) for r in records] == [(n // 3, n % 3) for n in range(18)]
    assert len(set(column(records, "explanation"))) == 18
    single = read_json_lines(root / "sampled.stdout")
    assert column(records[::3], "explanation") == column(single, "explanation")
    assert read_json_lines(root / "samples-slice.stdout") == records[12:]
    page = (root / "samples.html").read_text("utf-8")
    assert (page.count('<span class="token'), page.count("<th>Sample</th>")) == (2, 4)


def test_directions_are_explained_by_name_in_both_signs_alone_and_added(root, one_rank, twin):
    records = read_json_lines(root / "directions.jsonl")
    typical = {row: VECTORS[row] for row in (0, 4)}  # rows 1 and 2 of that file are outliers
    norms = {row: np.linalg.norm(vector) for row, vector in typical.items()}
    wanted = {(None, 0, row): vector for row, vector in typical.items()}
    for name, direction in zip(
        ["refusal", "W_dec[0]", "W_dec[1]"], unit(VECTORS[10:]), strict=False
    ):
        for sign in (1, -1):
            wanted[name, sign, None] = sign * direction * np.median([*norms.values()])
            for row, vector in typical.items():
                wanted[name, sign, row] = vector + sign * 0.5 * norms[row] * direction
    assert len(records) == len(wanted)
    for record in records:
        vector = wanted.pop((record["name"], record["sign"], record["added_to"]))
        np.testing.assert_allclose(record[VECTOR], vector, atol=1e-5)
        assert record["explanation"] == twin.verbalize(torch.tensor(vector))
    assert "bias in" in one_rank.stderr
    assert "Scores say little here" in one_rank.stderr


def test_explanations_are_kept_when_scoring_fails(root, one_rank):
    assert one_rank.returncode == 1
    assert "it reads at most 22" in one_rank.stderr
    records = read_json_lines(root / "kept.jsonl")
    assert [set(r) for r in records] == [
        {"format_version", "row", "explanation", "status", VECTOR}
    ] * 6


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("explain av", "either a file of vectors, or --text"),
        ("explain av vectors.npy --text=A", "either a file of vectors, or --text"),
        ("explain av vectors.npy --html=page.html", "go with --text"),
        ("explain av vectors.npy --temperature=-1", "temperature must be"),
        ("explain av vectors.npy --output=vectors.npy", "end this file's name in .jsonl"),
        ("explain av vectors.npy --output=vectors.npy/out.jsonl", "cannot write"),
        ("explain av vectors.npy --reconstructor=base", "base is not a reconstructor"),
        ("explain av vectors.npy --samples=2 --temperature=0", "all the same"),
        ("explain av vectors.npy --around=vectors.npy", "--around goes with --directions"),
        ("explain av --text=A --directions", "goes with a file of vectors"),
        ("explain ar vectors.npy", "ar is a reconstructor"),
        ("explain base vectors.npy", "marker"),
        ("explain av --text=", "--text is empty"),
        ("explain av --text=A --nla-extract-layer=9", "not one of this model's blocks"),
        ("explain av --text=A --base-model=.", "Name another with --base-model"),
        (f"explain av --text={'A' * 513}", "has 513 tokens"),
        ("score av explanation.parquet", "av is not a reconstructor"),
        ("score ar vectors.npy", "has no explanations"),
        ("score short-ar explanation.parquet", "row 1: the reconstructor's prompt has 26 tokens"),
    ],
)
def test_a_bad_command_is_refused_before_a_model_loads(root, monkeypatch, command, cause):
    monkeypatch.chdir(root)
    with pytest.raises(InputError, match=cause):
        run_here(*command.split())


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({VECTOR: [1.0] * 5, "explanation": "a"}, "are 5 wide"),
        ({VECTOR: [[1.0] * WIDTH] * 2, "explanation": "a"}, "row 0: it has 2 vectors"),
        ({VECTOR: [float("nan")] * WIDTH, "explanation": "a"}, "row 0: its vector is not finite"),
        ({VECTOR: [1.0] * WIDTH, "explanation": None}, "row 0: its explanation must be text"),
        ({VECTOR: [1.0] * WIDTH, "prompt": "<c><INJECT></c>"}, "has no explanations"),
    ],
)
def test_a_bad_row_is_named_before_a_model_loads(root, tmp_path, row, cause):
    (data := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=cause):
        run_here("score", root / "ar", data)


@pytest.mark.parametrize(("command", "model"), [("score", "ar"), ("explain", "av")])
def test_the_input_is_never_overwritten(root, tmp_path, command, model):
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({VECTOR: [1.0] * WIDTH}))
    with pytest.raises(InputError, match="is the input"):
        run_here(command, root / model, f"{data}@[:1]", "--output", data)


def test_every_rank_closes_its_process_group(four_ranks):
    assert four_ranks.stderr.count("open at exit: False") == 4
