"""`evaluate` on small random models: each figure against plain Hugging Face and NumPy."""

import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.row_readers import IDS, TEXT, VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.templates import unwrap_explanation
from tests.commands import TP_SP_PP, read_json_lines, run_all, run_here
from tests.reference import block_output, load_reference, spliced_logits, steered_answer
from tests.tiny import (
    HEAD,
    save_tiny_model,
    save_tiny_reconstructor,
    tiny_sidecar,
    tiny_tokenizer,
)

LAYER, DOCUMENTS, EACH, NEW_TOKENS = 2, 12, 3, 6
ROWS = DOCUMENTS * EACH
TOKENIZER = tiny_tokenizer()
FLOORS = ("", "token_", "quote_", "text_")


def document(number):
    words = random.Random(number).choices("red fox ran far into dark wood at dusk".split(), k=9)
    return f"Ann saw {number} {' '.join(words)}"


TEXTS = [document(n)[:length] for n in range(DOCUMENTS) for length in (14 + n, 27, 40)]
ENDS, SIGNS = ["!", "! ", "!\n"] * DOCUMENTS, ["!", "! _", "! \\n"] * DOCUMENTS
SPACED = [text + end for text, end in zip(TEXTS, ENDS, strict=True)]
SENTENCES = [
    (f"It is Ann saw {row // EACH}. ", f"Then {'Bob' if row % 3 else 'Ann'} ran 77.")
    for row in range(ROWS)
]
"""The first copies three words. The second invents a number, and two times in three a name."""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("figures")
    base = load_reference(save_tiny_model(root / "base", "qwen3", initializer_range=0.2))
    save_tiny_model(root / "other", "qwen2")
    save_tiny_model(root / "av", "qwen2", initializer_range=0.6)
    save_sidecar(tiny_sidecar(kind="model", role="av", base_model=str(root / "base")), root / "av")
    save_tiny_reconstructor(root / "ar")
    save_tiny_reconstructor(root / "short-ar", positions=60)
    save_tiny_reconstructor(root / "signs-ar", shows_whitespace=True)

    def save(name, texts, layer=LAYER, subject="base", without=(), **changes):
        ids = [TOKENIZER.encode(text) for text in texts]
        columns = {
            VECTOR: torch.stack([block_output(base, row, LAYER)[-1] for row in ids]),
            "doc_id": [str(row // EACH) for row in range(len(texts))],
            "n_raw_tokens": list(map(len, ids)),
            TEXT: texts,
            IDS: ids,
            "explanation": ["".join(SENTENCES[row % ROWS]) for row in range(len(texts))],
        }
        columns = {key: x for key, x in (columns | changes).items() if key not in without}
        sidecar = Sidecar(extract_layer=layer, base_model=subject and str(root / subject))
        write_activations(root / f"{name}.parquet", [columns], sidecar)

    save("rows", [*TEXTS, "A"])  # the last is a first token
    save("no-ids", TEXTS, without=[IDS], **{TEXT: ["Another text", *TEXTS[1:]]})
    save("no-texts", TEXTS, subject=None, without=[IDS, TEXT, "doc_id"])
    save("other-no-texts", TEXTS, subject="other", without=[IDS, TEXT])
    save("spaced", TEXTS, subject=None, without=[IDS], **{TEXT: SPACED})
    save("block-1", TEXTS, layer=1)
    save("long", [text + " and so on" * 4 for text in TEXTS], explanation=["a"] * ROWS)
    save("alike", ["The same"] * ROWS)
    save("bad-ids", TEXTS, **{IDS: [[-1]] * ROWS})
    return root


def evaluate(root, name, data="rows", *flags, ar="ar"):
    files = [root / f"{data}.parquet", "--reconstructor", root / ar, "--output", root / name]
    return ["evaluate", *files, *flags]


def with_verbalizer(root, name, *flags):
    verbalizer = ["--verbalizer", root / "av", f"--max-new-tokens={NEW_TOKENS}"]
    return evaluate(root, name, "rows", *verbalizer, *flags)


@pytest.fixture(scope="module")
def one_rank(root):
    commands = {
        "stored": evaluate(root, "stored"),
        "written": with_verbalizer(root, "written", "--against", root / "stored"),
        "no-ids": evaluate(root, "no-ids", "no-ids"),
        "no-texts": evaluate(root, "no-texts", "no-texts"),
        "long": evaluate(root, "long", "long", ar="short-ar"),
        "signs": evaluate(root, "signs", "spaced", ar="signs-ar"),
        "no-signs": evaluate(root, "no-signs", "spaced"),
        "score": ["score", root / "ar", root / "rows.parquet"],
        "checkpoint": ["convert", root / "ar", root / "checkpoint"],
        "of-checkpoint": evaluate(root, "of-checkpoint", "no-texts", ar="checkpoint"),
        "export": ["convert", root / "checkpoint", root / "export"],
        # It fails, so it goes last.
        "other": evaluate(root, "of-other", "rows", "--base-model", root / "other"),
    }
    commands["export"] += ["--report", root / "of-checkpoint"]
    result = run_all(root, 1, commands, check=False)
    assert (root / "other.stdout").exists(), result.stderr
    return result


@pytest.fixture(scope="module")
def read(root, one_rank):
    def read(name):
        report = json.loads((root / name / "report.json").read_text())
        values = {name: figure["value"] for name, figure in report["figures"].items()}
        rows = pq.read_table(root / name / "rows.parquet").to_pylist()
        return SimpleNamespace(**report, values=values, rows=rows)

    return read


@pytest.fixture(scope="module")
def twin(root):
    """The figures, from their definitions."""
    base, av, ar = (load_reference(root / name) for name in ("base", "av", "ar"))
    ids = [TOKENIZER.encode(text) for text in TEXTS]
    raw = np.stack([block_output(base, row, LAYER)[-1] for row in ids]).astype(float)
    true, documents = unit(raw), np.arange(ROWS) // EACH
    prompt = torch.tensor([TOKENIZER.encode("<s>user\n<c>ω</c> is</s><s>assistant\n")])

    @torch.no_grad()
    def verbalize(vector):
        embeddings = av.get_input_embeddings()(prompt)
        embeddings[prompt == TOKENIZER.encode("ω")[0]] = 5 * torch.tensor(vector).float()
        new = av.generate(inputs_embeds=embeddings, do_sample=False, max_new_tokens=NEW_TOKENS)
        return unwrap_explanation(TOKENIZER.decode(new[0], skip_special_tokens=True))

    def reconstruct(texts):
        prompts = [TOKENIZER.encode(f"<t>{text.strip()}</t> means") for text in texts]
        return unit(np.stack([HEAD @ block_output(ar, row, LAYER)[-1] for row in prompts]))

    def fve(texts):
        return 1 - np.square(reconstruct(texts) - true).sum() / (true.var(0).sum() * ROWS)

    def kl(directions):
        total = 0
        for row, direction, vector in zip(ids, directions, raw, strict=True):
            new = {len(row) - 1: torch.tensor(direction * np.linalg.norm(vector))}
            p, q = (spliced_logits(base, row, LAYER, x)[-1].log_softmax(-1) for x in ({}, new))
            total += (p.exp() * (p - q)).sum().item()
        return total

    def figures(explanations):
        lengths = [len(TOKENIZER.encode(text)) for text in explanations]
        quotes = [text[-n:] if n else "" for text, n in zip(TEXTS, lengths, strict=True)]
        readings = (explanations, [text[-1] for text in TEXTS], quotes, TEXTS)
        mean, found = true.mean(0), {"length": np.mean(lengths)}
        mean_kl = kl(unit(np.tile(mean, (ROWS, 1))))
        for prefix, texts in zip(FLOORS, readings, strict=True):
            predicted = reconstruct(texts)
            cosines = predicted @ true.T
            within = np.where(documents[:, None] == documents, cosines, -2)
            centred = unit(predicted - mean) * unit(true - mean)
            found |= {
                f"{prefix}fve": fve(texts),
                f"{prefix}kl_recovered": 1 - kl(predicted) / mean_kl,
                f"{prefix}retrieval": np.mean(cosines.argmax(1) == np.arange(ROWS)),
                f"{prefix}retrieval_in_document": np.mean(within.argmax(1) == np.arange(ROWS)),
                f"{prefix}centred_cosine": centred.sum(1).mean(),
            }
        errors = np.square(reconstruct(explanations)[:, None] - true).sum(-1)
        found["shuffled_fve"] = 1 - errors[~np.eye(ROWS, dtype=bool)].mean() / true.var(0).sum()
        return found | {"chance_retrieval": 1 / ROWS, "chance_retrieval_in_document": 1 / EACH}

    explanations = list(map(verbalize, true))
    return SimpleNamespace(base=base, ids=ids, explanations=explanations, fve=fve, figures=figures)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def assert_has(found, wanted):
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)


def test_the_figures_of_a_files_explanations_equal_hugging_faces(read, twin):
    assert_has(read("stored").values, twin.figures(["".join(pair) for pair in SENTENCES]))


@pytest.mark.parametrize(("name", "ends"), [("signs", SIGNS), ("no-signs", ENDS)])
def test_the_floors_end_in_signs_for_white_space_only_if_the_labels_did(read, twin, name, ends):
    texts = [text + end for text, end in zip(TEXTS, ends, strict=True)]
    starts = (max(len(SPACED[row]) - len("".join(SENTENCES[row])), 0) for row in range(ROWS))
    floors = {
        "token_fve": [end[1:] or end for end in ends],
        "quote_fve": [text[start:] for text, start in zip(texts, starts, strict=True)],
        "text_fve": texts,
    }
    assert_has(read(name).values, {figure: twin.fve(floor) for figure, floor in floors.items()})


def test_the_figures_of_a_verbalizers_explanations_equal_hugging_faces(read, twin):
    report = read("written")
    assert [row["explanation"] for row in report.rows[:ROWS]] == twin.explanations
    assert len(set(twin.explanations)) > ROWS / 2
    assert_has(report.values, twin.figures(twin.explanations))
    cut_off = [row["status"] != "complete" for row in report.rows[:ROWS]]
    assert report.values["malformed"] == pytest.approx(np.mean(cut_off))


def test_splicing_the_true_vector_gives_a_kl_of_zero(read):
    rows = read("stored").rows
    assert max(abs(row["true_kl"]) for row in rows) < 1e-6
    assert min(row["kl"] for row in rows) > 1e-3


def test_edits_and_cuts_equal_hugging_faces(read, twin):
    report, (first, second) = read("stored"), zip(*SENTENCES, strict=True)
    wanted = {
        "without_sentence_1_fve": twin.fve(second),
        "without_sentence_2_fve": twin.fve(first),
        "reordered_fve": twin.fve([f"{b} {a}" for a, b in SENTENCES]),
    }
    assert_has(report.values, wanted)
    curve = {int(cut): figure["value"] for cut, figure in report.fve_by_tokens.items()}
    cuts = {n: twin.fve([(a + b)[:n] for a, b in SENTENCES]) for n in (1, 2, 4, 8, 16, 32, 64)}
    assert curve == pytest.approx(cuts, abs=1e-4)


def test_words_and_details_are_counted_as_they_were_planted(read, twin):
    report = read("stored")
    wanted = {"copied": 3 / 9, "shuffled_copied": 0, "malformed": 0, "predicted": 0}
    wanted |= {"unsupported_numbers": 1 / 2, "unsupported_names": 1 / 3, "unsupported": 5 / 12}
    assert_has(report.values, wanted)
    for row, ids in list(zip(report.rows, twin.ids, strict=False))[::9]:
        assert row["continuation"] == steered_answer(twin.base, TOKENIZER, ids, LAYER, {}, 32)


def test_agreement_is_that_of_own_samples_less_that_of_another_documents(read):
    def overlap(first, second):
        first, second = (set(re.findall(r"[^\W_]+", text.lower())) for text in (first, second))
        return len(first & second) / max(len(first | second), 1)

    report = read("written")
    rows, samples = report.rows, [row["samples"] for row in report.rows]
    assert sum(first != second for first, second in samples) > ROWS / 2
    others = samples[-(len(rows) // 2) :] + samples
    gaps = [overlap(*samples[r]) - overlap(samples[r][0], others[r][1]) for r in range(ROWS)]
    assert report.values["agreement"] == pytest.approx(np.mean(gaps)) != 0


def test_fve_is_that_of_score_and_a_first_token_is_in_neither(root, read):
    report, [summary] = read("stored"), read_json_lines(root / "score.stdout")
    assert_has(report.values, {name: summary[name] for name in ("fve", "shuffled_fve")})
    assert [row["outlier"] for row in report.rows] == [False] * ROWS + [True]
    assert (summary["outliers"], report.figures["fve"]["rows"]) == (1, ROWS)
    assert "1 outlier(s) are in no figure" in report.left_out[0]


def test_differences_from_an_earlier_report_are_those_of_the_figures(read):
    old, new = read("stored"), read("written")
    differences = {name: figure["value"] for name, figure in new.differences.items()}
    names = ("fve", "kl_recovered", "retrieval", "length")
    assert_has(differences, {name: new.values[name] - old.values[name] for name in names})
    # Paired, so what did not change has no interval to speak of.
    assert new.differences["text_fve"]["high"] - new.differences["text_fve"]["low"] < 1e-5
    same_reconstructor = {"reconstructor_gain": 0, "verbalizer_gain": differences["fve"]}
    assert_has(new.values, same_reconstructor | {"earlier_fve": old.values["fve"]})


def test_every_figure_has_an_interval_and_one_model_is_loaded_at_a_time(root, read):
    for name, figure in read("written").figures.items():
        assert figure["low"] - 1e-9 <= figure["value"] <= figure["high"] + 1e-9, name
    assert (root / "written.models").read_text() == "1"
    assert sorted(file.name for file in root.glob("written*/*")) == [
        "report.html",
        "report.json",
        "rows.parquet",
    ]


def test_the_terminal_gets_the_findings_and_a_table(root, read):
    printed, report = (root / "stored.stdout").read_text(), read("stored")
    assert printed.startswith("- ignores_vector: The explanations say nothing measurable")
    quote = re.search(r"A quote, as long +(\S+) \(", printed)
    assert float(quote[1]) == round(report.values["quote_fve"], 2)


def test_without_ids_a_text_that_gives_another_vector_is_counted_and_left_out(read):
    report = read("no-ids")
    assert [row["kl"] is None for row in report.rows] == [True] + [False] * (ROWS - 1)
    assert report.figures["kl_recovered"]["rows"] == ROWS - 1
    assert any(note.startswith("1 row(s) are not in KL recovered") for note in report.left_out)


def test_rows_without_texts_get_the_figures_that_need_none(read):
    report, whole = read("no-texts"), read("stored")
    kept = ("fve", "shuffled_fve", "retrieval", "centred_cosine", "length", "reordered_fve")
    assert_has(report.values, {name: whole.values[name] for name in kept})
    lacking = {"quote_fve", "text_retrieval", "kl_recovered", "copied", "unsupported", "agreement"}
    assert not lacking & set(report.figures)
    notes = " ".join(report.left_out)
    assert re.search("KL recovered is left out.*doc_id.*no text.*--verbalizer.*--judge", notes)


def test_a_text_too_long_for_the_reconstructor_is_read_from_its_end(read):
    errors = [row["text_mse"] for row in read("long").rows]
    assert all(0 < error < 4 for error in errors)


def test_an_exports_card_carries_its_layer_and_its_reports_figures(root, read):
    card, fve = (root / "export" / "README.md").read_text(), read("of-checkpoint").values["fve"]
    assert f"the output of block {LAYER}" in card
    assert f"| `fve` | {fve:.2f} (" in card
    with pytest.raises(InputError, match="about other weights"):
        run_here("convert", root / "checkpoint", root / "wrong", "--report", root / "long")


def test_another_subjects_vectors_are_refused_before_the_long_work(root, one_rank):
    assert f"are not those of block 2 of {root}/other" in one_rank.stderr.splitlines()[-1]
    assert not list(root.glob("of-other*/*"))


def test_four_ranks_give_one_ranks_figures(root, read):
    commands = {"split": with_verbalizer(root, "split", *TP_SP_PP)}
    run_all(root, 4, commands | {"copies": evaluate(root, "copies")})
    for name, alone in {"split": "written", "copies": "stored"}.items():
        assert_has(read(alone).values, read(name).values)
        assert (root / f"{name}.stdout").read_text().count("The reconstructor reads") == 1
    assert [r["continuation"] for r in read("copies").rows] == [
        r["continuation"] for r in read("stored").rows
    ]


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("rows.parquet@[:27]", [], "from 9 document.* at least 10"),
        ("alike.parquet", [], "all point one way"),
        ("block-1.parquet", [], "is for block 1, but .* reconstructs block 2"),
        ("bad-ids.parquet", [], "row 0: its token_ids must be a list"),
        ("other-no-texts.parquet", ["--verbalizer", "av"], "are from .*other, but the pair reads"),
        ("no-ids.parquet", ["--against", "stored"], "about other vectors"),
        ("rows.parquet", ["--against", "base"], "has no report.json"),
        ("rows.parquet", ["--against", "stored", "--output", "stored"], "would replace"),
        ("rows.parquet", ["--output", "written"], "holds a report on another pair"),
        ("rows.parquet", ["--output", "rows.parquet"], "is a file"),
        ("rows.parquet", ["--verbalizer", "ar"], "is a reconstructor"),
        ("rows.parquet", ["--base-model", "./missing"], "missing"),
        ("rows.parquet", ["--seed=1"], "--seed goes with --verbalizer"),
        ("rows.parquet", ["--nla-mode=add"], "go with --verbalizer"),
        ("rows.parquet", ["--api-base=http://127.0.0.1:1"], "--api-base goes with --judge"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(
    data, flags, message, root, one_rank, monkeypatch
):
    monkeypatch.chdir(root)
    with pytest.raises(InputError, match=message):
        run_here("evaluate", data, "--reconstructor=ar", "--output=refused", *flags)
    assert not (root / "refused" / "report.json").exists()
