import json
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nla_megatron.cli import check
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.sidecar_files import load_sidecar
from nla_megatron.errors import InputError
from nla_megatron.extraction.check import check_file
from tests import launch
from tests.commands import TP_SP_PP, run_all, run_here
from tests.reference import block_output, load_reference
from tests.tiny import FAMILIES, TEMPLATE, WIDTH, save_tiny_model, tiny_tokenizer

FILES = [f"{role}_sft{side}.parquet" for role in ("av", "ar") for side in ("", "_held_out")]
LAYOUTS = {"tp-sp-pp": TP_SP_PP, "dp": [], "tp-dp": ["--tensor-model-parallel-size=2"]}
LAST = 3


def sentences(count):
    draw, words = (
        random.Random(0),
        ["a", "cat", "sat", "on", "the", "mat", "and", "I", "ran", "off"],
    )
    return [f"{n} " + " ".join(draw.choices(words, k=draw.randint(1, 9))) for n in range(count)]


def chat_of(text):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": text.upper()}]


def rows_of(folder, name="av_sft"):
    sides = [folder / f"{name}{side}.parquet" for side in ("", "_held_out")]
    return [row for file in sides if file.exists() for row in pq.read_table(file).to_pylist()]


def vectors_of(rows):
    return np.array([row[VECTOR] for row in rows])


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Tiny models, and the commands that read 300 documents (3 parts) and 1,500 (12 parts)."""
    root = tmp_path_factory.mktemp("extract")
    for family in FAMILIES:
        save_tiny_model(root / family, family)
    (root / "text.txt").write_text("\n".join(sentences(1500)))

    def command(output, *flags, model="llama", layer=2, text="text.txt@[:300]"):
        required = [root / model, root / text, "--output", root / output]
        return ["extract", *required, "--nla-extract-layer", layer, *flags]

    def long(output, *flags, **options):
        flags = ("--positions-per-document=1", *flags)
        return command(output, *flags, **{"text": "text.txt"} | options)

    return SimpleNamespace(root=root, command=command, long=long)


@pytest.fixture(scope="module")
def killed(work):
    """The folder that a SIGKILL left, and copies of it for other tests to resume."""
    command = [sys.executable, "-m", "nla_megatron", *map(str, work.long("killed", "--nla-fp32"))]
    partial = work.root / "killed.partial"
    with subprocess.Popen(command, env=launch.environment()) as process:
        while process.poll() is None and not (partial / "part-000001.parquet").exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (work.root / "killed").exists()
    for name in ("resumed", "resumed-dp", "marked"):
        shutil.copytree(partial, work.root / f"{name}.partial")
    part = work.root / "marked.partial" / "part-000000.parquet"
    table = pq.read_table(part)
    marks = pa.array(["kept"] * len(table))
    pq.write_table(table.drop(["doc_id"]).append_column("doc_id", marks), part)
    return partial


@pytest.fixture(scope="module")
def one_rank(work, killed):
    labelled = [{"why": f"about {n}", "body": t, "id": n // 4} for n, t in enumerate(sentences(80))]
    (work.root / "labelled.jsonl").write_text("\n".join(map(json.dumps, labelled)))
    (work.root / "sparse.txt").write_text("short\n" * 200 + "12345678")
    columns = ["--text-column=body", "--label-column=why", "--id-column=id", "--held-out=0.4"]
    recorded = ["--nla-injection-scale=1e3", "--prompt-template", TEMPLATE, "--held-out=0"]
    few = {"text": "text.txt@[:20]"}
    commands = {
        "plain": work.command("plain"),
        "columns": work.command("columns", *columns, "--max-context=20", text="labelled.jsonl"),
        "recorded": work.command("recorded", *recorded, **few),
        "sparse": work.command("sparse", "--held-out=0", text="sparse.txt"),
        "add": work.command("add", "--nla-mode=add", "--held-out=0", **few),
    }
    chats = [{"messages": chat_of(text)} for text in sentences(20)]
    chats += [{"messages": [{"role": "user", "content": t}]} for t in ("No answer came.", "")]
    chats.append({"messages": []})
    (work.root / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    commands["chats"] = work.command(
        "chats", "--roles=assistant", "--held-out=0", text="chats.jsonl"
    )
    commands["layers-1"] = work.command("layers-1", layer="2,0")
    for family in FAMILIES:
        commands[family] = work.command(
            f"{family}-1", "--held-out=0", model=family, layer=LAST, **few
        )
    commands |= {name: work.long(name) for name in ("unbroken", "resumed", "marked")}
    return run_all(work.root, 1, commands)


@pytest.fixture(scope="module")
def four_ranks(work, killed):
    commands = {name: work.command(name, *flags) for name, flags in LAYOUTS.items()}
    for family in FAMILIES:
        options = {"model": family, "layer": LAST, "text": "text.txt@[:20]"}
        commands[family] = work.command(f"{family}-4", "--held-out=0", *TP_SP_PP, **options)
    patient = "--distributed-timeout-minutes=90"
    commands["layers-4"] = work.command("layers-4", *TP_SP_PP, patient, layer="0,2")
    return run_all(work.root, 4, commands | {"resumed-dp": work.long("resumed-dp")})


def assert_equal_to_a_hook(rows, model, layer):
    reference, tokenizer = load_reference(model), tiny_tokenizer()
    rows = rows[:: max(len(rows) // 40, 1)]
    contexts = [tokenizer.encode(row["detokenized_text_truncated"]) for row in rows]
    assert [len(ids) for ids in contexts] == [row["n_raw_tokens"] for row in rows]
    assert contexts == [row["token_ids"] for row in rows]
    states = [block_output(reference, ids, layer).numpy() for ids in contexts]
    np.testing.assert_allclose(vectors_of(rows), [s[-1] for s in states], atol=1e-4)
    assert np.abs(vectors_of(rows) - [s[-2] for s in states]).max() > 0.1


def assert_same_data(folder, other):
    for name in FILES:
        ours, theirs = pq.read_table(folder / name), pq.read_table(other / name)
        assert ours.drop([VECTOR]).equals(theirs.drop([VECTOR]))
        vectors = [vectors_of(table.select([VECTOR]).to_pylist()) for table in (ours, theirs)]
        np.testing.assert_allclose(*vectors, atol=1e-4)
        first, second = load_sidecar(folder / name), load_sidecar(other / name)
        assert vars(first) == vars(second) | {"fve_baseline": pytest.approx(second.fve_baseline)}


def test_vectors_equal_a_hook_on_block_k(work, one_rank):
    assert_equal_to_a_hook(rows_of(work.root / "plain"), work.root / "llama", 2)


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_block_is_read_before_the_final_norm(work, one_rank, four_ranks, family, ranks):
    assert_equal_to_a_hook(rows_of(work.root / f"{family}-{ranks}"), work.root / family, LAST)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_files_do_not_depend_on_the_layout(work, one_rank, four_ranks, layout):
    assert_equal_to_a_hook(rows_of(work.root / layout), work.root / "llama", 2)
    assert_same_data(work.root / layout, work.root / "plain")


@pytest.mark.parametrize("ranks", [1, 4])
def test_several_layers_get_a_folder_each_as_if_taken_alone(work, one_rank, four_ranks, ranks):
    folder = work.root / f"layers-{ranks}"
    assert sorted(path.name for path in folder.iterdir()) == ["layer-0", "layer-2"]
    assert_same_data(folder / "layer-2", work.root / "plain")
    assert_equal_to_a_hook(rows_of(folder / "layer-0"), work.root / "llama", 0)
    assert load_sidecar(folder / "layer-0" / FILES[0]).extract_layer == 0


def test_a_chats_vectors_are_hugging_faces_on_its_template_and_of_the_chosen_role(work, one_rank):
    reference, tokenizer = load_reference(work.root / "llama"), tiny_tokenizer()
    rows, texts = rows_of(work.root / "chats"), sentences(20)
    assert len(rows) > 100
    for row in rows[::5]:
        chat = chat_of(texts[int(row["doc_id"].partition(":")[2])])
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        assert len(ids) - len(chat[1]["content"]) <= row["n_raw_tokens"] < len(ids)
        state = block_output(reference, ids, 2)[row["n_raw_tokens"] - 1]
        np.testing.assert_allclose(row[VECTOR], state, atol=1e-4)
    assert "reading chats.jsonl" in one_rank.stderr


def test_check_takes_the_whole_output_and_shows_each_file(work, one_rank, capsys):
    check.run(
        Namespace(
            data=[str(work.root / "layers-1")], tokenizer=None, nla_sidecar=None, seq_length=None
        )
    )
    shown = capsys.readouterr().out
    assert shown.count(": OK. ") == 8
    assert [shown.count(f"layer: {k} of {work.root / 'llama'}") for k in (0, 2)] == [4, 4]
    rows = pq.read_table(work.root / "layers-1" / "layer-0" / FILES[0]).to_pylist()
    assert f"median {np.median(np.linalg.norm(vectors_of(rows), axis=1)):.4g}" in shown
    assert f"row 0, response: {rows[0]['response']!r}" in shown


def test_every_file_passes_the_check_that_training_runs(work, one_rank):
    for name in FILES:
        file = work.root / "plain" / name
        assert f"OK. {load_sidecar(file).row_count:,} rows" in check_file(str(file))
        assert pq.read_schema(file).field(VECTOR).type == pa.list_(pa.float32(), WIDTH)


def test_both_halves_get_the_same_vectors_and_labels(work, one_rank):
    av, ar = rows_of(work.root / "plain"), rows_of(work.root / "plain", "ar_sft")
    for first, second in zip(av, ar, strict=True):
        label = first["detokenized_text_truncated"][-8:].strip()  # a token is a byte here
        assert first["response"] == f"<explanation>\n{label}\n</explanation>"
        assert second["prompt"] == f"Summary of the following text: <text>{label}</text> <summary>"
        assert first[VECTOR] == second[VECTOR]


@pytest.mark.parametrize("name", ["plain", "columns"])
def test_no_document_is_on_both_sides(work, one_rank, name):
    train, held_out = (
        set(pq.read_table(work.root / name / file)["doc_id"].to_pylist()) for file in FILES[:2]
    )
    assert len(train) > len(held_out) > 0
    assert not train & held_out


def test_a_label_from_a_column_goes_with_the_end_of_its_text(work, one_rank):
    rows = rows_of(work.root / "columns")
    assert {row["response"]: row["detokenized_text_truncated"] for row in rows} == {
        f"<explanation>\nabout {n}\n</explanation>": text[-20:]
        for n, text in enumerate(sentences(80))
    }
    assert_equal_to_a_hook(rows, work.root / "llama", 2)


def test_the_sidecar_records_the_model_the_baseline_and_a_scale_from_the_norms(work, one_rank):
    norms = {}
    for name in FILES:
        file = work.root / "plain" / name
        sidecar, vectors = load_sidecar(file), vectors_of(pq.read_table(file).to_pylist())
        norms[name] = np.linalg.norm(vectors, axis=1, keepdims=True)
        scaled = vectors / norms[name] * WIDTH**0.5
        assert sidecar.fve_baseline == pytest.approx(((scaled - scaled.mean(0)) ** 2).mean())
        assert sidecar.injection_scale == pytest.approx(np.median(norms[FILES[0]]), rel=0.05)
        assert (sidecar.base_model, sidecar.extract_layer) == (str(work.root / "llama"), 2)
    assert f"an injection scale of {sidecar.injection_scale:g}, " in one_rank.stderr


def test_a_given_scale_template_and_mode_are_recorded(work, one_rank):
    recorded, add = (load_sidecar(work.root / name / FILES[0]) for name in ("recorded", "add"))
    assert (recorded.injection_scale, recorded.av_template) == (1000, TEMPLATE)
    assert rows_of(work.root / "recorded")[0]["prompt"][0]["content"] == "<c><INJECT></c> is"
    assert (add.mode, add.scale_is_set) == ("add", False)
    assert not list((work.root / "add").glob("*held_out*"))


def test_short_documents_give_no_rows_even_for_a_whole_part(work, one_rank):
    assert [row["doc_id"] for row in rows_of(work.root / "sparse")] == ["sparse.txt:200"]


def test_documents_that_give_no_row_are_named_with_the_reason(one_rank):
    for said in (
        r"1 document\(s\) are blank, and left out: chats.jsonl:22",
        r"gave no row, having no token of --roles assistant with .*: chats.jsonl:20",
        r"200 document\(s\) gave no row, being shorter than .*sparse.txt:4; and 195 more",
    ):
        assert re.search(said, one_rank.stderr)


def test_a_killed_job_resumes_to_the_same_bytes(work, killed, one_rank):
    done = len(list(killed.glob("part-*")))
    assert 2 <= done < 12
    assert f"{done} of 12 parts are done" in one_rank.stderr
    resumed, unbroken = (
        {file.name: file.read_bytes() for file in (work.root / name).iterdir()}
        for name in ("resumed", "unbroken")
    )
    assert len(resumed) == 8
    assert resumed == unbroken
    assert not (work.root / "resumed.partial").exists()


def test_finished_parts_are_not_computed_again(work, one_rank):
    assert any(row["doc_id"] == "kept" for row in rows_of(work.root / "marked"))


def test_a_killed_job_resumes_under_another_layout(work, one_rank, four_ranks):
    assert_same_data(work.root / "resumed-dp", work.root / "unbroken")


@pytest.mark.parametrize(
    ("flags", "options", "cause"),
    [
        (["--seed=1"], {}, "--seed was 0 and is now 1"),
        (["--whole-words"], {}, "--whole-words was False and is now True"),
        ([], {"layer": 1}, "--nla-extract-layer was 2 and is now 1"),
        ([], {"text": "text.txt@[1:]"}, "the text's checksum was"),
        ([], {"model": "qwen2"}, "the model's checksum was"),
    ],
)
def test_resuming_under_other_settings_is_refused(work, killed, flags, options, cause):
    before = sorted(killed.iterdir())
    with pytest.raises(InputError, match=cause):
        run_here(*work.long("killed", *flags, **options))
    assert sorted(killed.iterdir()) == before


@pytest.mark.parametrize(
    ("flags", "options", "cause"),
    [
        ([], {"layer": 4}, "not one of this model's blocks, 0 to 3"),
        ([], {"text": "absent.txt"}, "no such file"),
        ([], {"text": "late.jsonl"}, "row 300: there is no column 'text'"),
        ([], {"text": "text.txt@[5:6]"}, "every usable document fell on the training side"),
        (["--min-context=200"], {}, "no document has a token with 200 to 2048"),
        (["--max-context=513"], {"model": "gpt2"}, "reads at most 512"),
        (["--min-context=9", "--max-context=8"], {}, "is over --max-context"),
        (["--positions-per-document=0"], {}, "must be at least 1"),
        (["--roles=user"], {}, "is not a chat, so it has no roles"),
        ([], {"layer": "1,4"}, "layer 4 is not one of"),
        (["--held-out=10"], {}, "Give a share"),
        (["--label-column=why"], {}, "is plain text, with no column 'why'"),
        (["--label-column=why", "--nearest-first"], {}, "gives the labels"),
        (["--prompt-template=Explain."], {}, "needs {injection_char}"),
        (["--prompt-template=<{injection_char}><{injection_char}>"], {}, "has 2 slots"),
        (["--nla-mode=add", "--nla-injection-scale=5"], {}, "takes raw vectors"),
        (["--tensor-model-parallel-size=2"], {}, "need a multiple of 2 ranks"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(work, flags, options, cause):
    (work.root / "late.jsonl").write_text('{"text": "a sound document"}\n' * 300 + '{"txt": "?"}')
    with pytest.raises(InputError, match=cause):
        run_here(*work.command("refused", *flags, **options))
    assert not list(work.root.glob("*refused*"))


def test_an_output_that_cannot_be_written_is_refused_before_the_text_is_read(work):
    with pytest.raises(InputError, match="cannot write"):
        run_here(*work.command("text.txt/out", text="absent.txt"))


@pytest.mark.parametrize(("taken", "cause"), [("a", "already exists"), ("b.partial", "in the way")])
def test_a_folder_of_the_users_is_left_alone(work, taken, cause):
    (notes := work.root / taken / "notes.txt").parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(InputError, match=cause):
        run_here(*work.command(taken[0]))
    assert list(notes.parent.iterdir()) == [notes]
