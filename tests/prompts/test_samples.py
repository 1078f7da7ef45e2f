import pickle
from dataclasses import replace

import pytest
from torch.utils.data import DataLoader

from nla_megatron.data.activations import open_activations
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.errors import InputError
from nla_megatron.injection.sites import prompt_sites
from nla_megatron.prompts import token_table as encoding
from nla_megatron.prompts.samples import Samples
from nla_megatron.prompts.templates import wrap_explanation

ROW = {"prompt": "<concept><INJECT></concept>", "response": "A cat.", VECTOR: [3, 4]}
AR_PROMPT = "Summary of the following text: <text>A cat.</text> <summary>"


@pytest.fixture
def samples(jsonl, tokenizer, sidecar):
    def samples(rows, responses=True, **changes):
        data = open_activations(jsonl(rows))
        return Samples(data, tokenizer, replace(sidecar, **changes), responses=responses)

    return samples


def test_a_sample_is_prompt_response_and_end_of_turn(samples, tokenizer, sidecar):
    (sample,) = samples([ROW], injection_scale=150.0)
    prompt, response = sample.tokens[: sample.prompt_length], sample.tokens[sample.prompt_length :]
    assert (
        tokenizer.decode(prompt) == "<bos><turn>user\n<concept>ω</concept><end>\n<turn>assistant\n"
    )
    assert tokenizer.decode(response) == "A cat.<end>"
    assert sample.sites == [prompt.index(sidecar.marker.token_id)]
    assert sample.vectors.tolist() == [[3, 4]]


def test_a_marker_in_the_response_is_not_a_site(samples, sidecar):
    (sample,) = samples([ROW | {"response": "<concept>ω</concept>"}])
    in_prompt, _in_response = prompt_sites(sample.tokens, sidecar.marker)
    assert sample.sites == [in_prompt]


def test_a_run_of_markers_takes_a_vector_each_and_plain_chat_takes_none(samples):
    run = {"prompt": "<c><INJECT><INJECT></c>", VECTOR: [[1, 2], [3, 4]]}
    oracle, chat = samples([ROW | run, {"prompt": "Hi", "response": "Hello"}])
    assert oracle.sites == [oracle.sites[0], oracle.sites[0] + 1]
    assert oracle.vectors.tolist() == [[1, 2], [3, 4]]
    assert (chat.sites, chat.vectors.shape) == ([], (0, 2))


def test_vectors_alone_get_the_sidecars_prompt(samples, tokenizer):
    (sample,) = samples([[3, 4]], responses=False)
    assert "Explain <concept>ω</concept>" in tokenizer.decode(sample.tokens)
    assert sample.prompt_length == len(sample.tokens)


@pytest.mark.parametrize(
    "row",
    [{"prompt": AR_PROMPT, VECTOR: [3, 4]}, ROW | {"response": wrap_explanation("A cat.")}],
    ids=["its own file", "the verbalizer's file"],
)
def test_the_reconstructor_gets_its_prompt_and_a_target(samples, tokenizer, row):
    (sample,) = samples([row], role="ar")
    assert tokenizer.decode(sample.tokens) == "<bos>" + AR_PROMPT
    assert (sample.sites, sample.vectors.tolist()) == ([], [[3, 4]])


@pytest.mark.parametrize(
    ("role", "changes", "cause"),
    [
        ("av", {"prompt": "No marker"}, r"1 vector\(s\) for 0 site"),
        ("av", {VECTOR: None}, r"0 vector\(s\) for 1 site"),
        ("av", {VECTOR: [[1, 2], [3, 4]]}, r"2 vector\(s\) for 1 site"),
        ("av", {"prompt": '<c>"<INJECT></c>'}, """'>"'"""),
        ("av", {"prompt": '<c>"ω</c>'}, """'>"'"""),
        ("av", {"prompt": None}, "prompt is missing"),
        ("av", {VECTOR: [1, 2, 3]}, "3 values"),
        ("av", {VECTOR: [1, float("inf")]}, "not finite"),
        ("av", {"response": None}, "response is missing"),
        ("av", {"response": 7}, "response must be text"),
        ("av", {"response": "\ud83d"}, "not valid Unicode"),
        ("ar", {"prompt": AR_PROMPT + " "}, "critic_suffix_ids"),
        ("ar", {VECTOR: None}, "needs one as its target"),
    ],
)
def test_a_bad_row_is_named_by_its_number_in_the_file(
    jsonl, tokenizer, sidecar, role, changes, cause
):
    path = jsonl([ROW, ROW, ROW | changes, ROW])
    samples = Samples(open_activations(f"{path}@[1:]"), tokenizer, replace(sidecar, role=role))
    with pytest.raises(InputError, match=f"data.jsonl, row 2: .*{cause}"):
        samples[1]
    assert samples[0].tokens == samples[2].tokens


@pytest.mark.filterwarnings("ignore:.*multi-threaded", "ignore:This DataLoader")
def test_workers_and_copies_read_the_same_samples(samples):
    rows = samples([ROW | {"response": "x" * (n % 9 + 1), VECTOR: [n, 1]} for n in range(600)])
    order = [599, 3, 512, 511, 0]
    workers = DataLoader(rows, None, sampler=order, num_workers=2, multiprocessing_context="fork")
    copy = pickle.loads(pickle.dumps(rows))
    for row, sample in zip(order, workers, strict=True):
        assert sample.vectors.tolist() == [[row, 1]]
        assert sample.tokens == copy[row].tokens
        assert len(sample.tokens) == rows.lengths()[row] == sample.prompt_length + row % 9 + 2


def test_cached_tokens_are_reused_for_the_same_settings_only(
    cache, jsonl, make_tokenizer, sidecar, monkeypatch
):
    path = jsonl([ROW, ROW | {"response": "A dog."}])
    merged = make_tokenizer(merges=[("c", "a")])
    settings = [
        (path, make_tokenizer(), sidecar),
        (f"{path}@[1:]", make_tokenizer(), sidecar),
        (path, make_tokenizer(chat=None), sidecar),
        (path, merged, sidecar),
        (path, make_tokenizer(), replace(sidecar, role="ar")),
    ]

    def first_rows():
        return [tuple(Samples(open_activations(p), t, s)[0].tokens) for p, t, s in settings]

    fresh = first_rows()
    assert len(set(fresh)) == len(settings)
    monkeypatch.delattr(encoding, "write_records")
    assert first_rows() == fresh
