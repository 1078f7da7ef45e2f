from argparse import ArgumentParser
from dataclasses import replace

import numpy as np
import pytest

from nla_megatron.cli import check as command
from nla_megatron.data.activations import open_activations
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.samples import Samples, check_samples

ROW = {"prompt": "<concept><INJECT></concept>", "response": "A cat.", VECTOR: [3, 4]}


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


@pytest.fixture
def check(capsys):
    def check(*argv):
        command.add_arguments(parser := ArgumentParser())
        command.run(parser.parse_args(list(map(str, argv))))
        return capsys.readouterr().out

    return check


def test_one_error_names_the_first_bad_rows_and_counts_the_rest(jsonl, tokenizer, sidecar):
    bad = [ROW | {VECTOR: [1]}, ROW, ROW | {"response": ""}, *[ROW | {"prompt": "Hi"}] * 6]
    with pytest.raises(InputError) as error:
        check_samples(Samples(open_activations(jsonl([ROW, *bad])), tokenizer, sidecar))
    head, *rows, tail = str(error.value).splitlines()
    assert head.startswith("8 of the 10 rows")
    assert "row 1: its vector has 1 values" in rows[0]
    assert "row 3: its response is missing" in rows[1]
    assert (len(rows), tail.strip()) == (5, "... and 3 more.")


def test_a_row_may_fill_the_limit_but_not_pass_it(jsonl, tokenizer, sidecar):
    rows = [ROW, ROW | {"response": "A longer cat."}]
    samples = Samples(open_activations(jsonl(rows)), tokenizer, sidecar)
    longest = len(samples[1].tokens)
    check_samples(samples, max_length=longest)
    with pytest.raises(InputError, match=f"row 1: it has {longest} tokens.*Nothing is truncated"):
        check_samples(samples, max_length=longest - 1)


def test_the_command_needs_no_scale_or_mode_and_finds_the_tokenizer(check, jsonl, sidecar, folder):
    save_sidecar(replace(sidecar, base_model=folder), path := jsonl([ROW, ROW]))
    assert "OK. 2 rows, 2 vectors of width 2" in check(path)
    with pytest.raises(InputError, match="over the limit of 9"):
        check(path, "--seq-length", 9)


def test_the_named_sidecar_beats_the_datas(check, jsonl, sidecar, folder, tmp_path):
    save_sidecar(sidecar, path := jsonl([ROW]))
    save_sidecar(Sidecar(d_model=5), tmp_path / "model")
    with pytest.raises(InputError, match=r"width \(d_model\) is 5"):
        check(path, "--tokenizer", folder, "--nla-sidecar", tmp_path / "model")


def test_only_a_stage_that_trains_on_responses_needs_them(check, jsonl, sidecar, folder):
    path = jsonl([{"prompt": ROW["prompt"], VECTOR: [3, 4]}])
    save_sidecar(replace(sidecar, stage="rl"), path)
    assert "no responses" in check(path, "--tokenizer", folder)
    save_sidecar(replace(sidecar, stage="av_sft"), path)
    with pytest.raises(InputError, match="response is missing"):
        check(path, "--tokenizer", folder)


def test_vectors_alone_need_neither_sidecar_nor_tokenizer(check, tmp_path):
    np.save(tmp_path / "a.npy", [[1.0, 2.0], [np.nan, 0.0]])
    assert "OK. 1 rows" in check(f"{tmp_path}/a.npy@[:1]")
    with pytest.raises(InputError, match="row 1: its vector is not finite"):
        check(tmp_path / "a.npy")


def test_what_is_missing_is_asked_for(check, jsonl, sidecar, folder):
    with pytest.raises(InputError, match="has no sidecar"):
        check(path := jsonl([ROW]), "--tokenizer", folder)
    save_sidecar(sidecar, path)
    with pytest.raises(InputError, match="--tokenizer"):
        check(path)
    with pytest.raises(
        InputError, match="no column activation_vector, only prompt, response, acts"
    ):
        check(
            jsonl([{"prompt": ROW["prompt"], "response": "A", "acts": [1, 2]}]),
            "--tokenizer",
            folder,
        )


@pytest.mark.parametrize("part", ["", "iter_0000002"])
def test_the_base_model_may_be_a_checkpoint(jsonl, check, tokenizer, sidecar, tmp_path, part):
    root, data = tmp_path / "checkpoint", jsonl([ROW])
    tokenizer.save_pretrained(root / "huggingface")
    (root / "huggingface" / "config.json").write_text('{"model_type": "llama"}')
    (root / "iter_0000002").mkdir()
    (root / "iter_0000002" / ".metadata").touch()
    save_sidecar(replace(sidecar, base_model=str(root / part)), data)
    assert "OK. 1 rows" in check(data)


def test_every_file_is_checked_although_one_is_bad(check, capsys, tmp_path):
    for name, value in {"a": np.nan, "b": 3.0, "c": np.inf}.items():
        np.save(tmp_path / f"{name}.npy", [[4.0, value]])
    with pytest.raises(InputError, match=r"(?s)a\.npy, row 0.*c\.npy, row 0"):
        check(*sorted(tmp_path.iterdir()))
    assert "norms: 5 to 5, median 5" in capsys.readouterr().out
