"""`train --nla-cut-explanations`."""

import random
from collections import Counter

import pytest

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.activations import open_activations
from nla_megatron.errors import InputError
from nla_megatron.prompts.samples import Samples
from nla_megatron.training.cuts import Cuts
from tests.tiny import tiny_sidecar, tiny_tokenizer, tiny_vectors
from tests.training.runs import train_each


def save(path, prompt, **fields):
    sidecar = tiny_sidecar(role="ar", stage="ar_sft", extract_layer=1, **fields)
    columns = {"activation_vector": tiny_vectors(8), "prompt": [prompt] * 8}
    write_activations(path, [columns], sidecar)
    return Samples(open_activations(path), tiny_tokenizer(), sidecar)


def test_half_of_the_explanations_are_cut_and_keep_their_template(tmp_path):
    samples = save(tmp_path / "ar.parquet", "[abcdef] is", ar_template="[{explanation}] is")
    drawn = [Cuts(samples, 3).sample(0, random.Random(seed)) for seed in range(300)]
    counts = Counter(samples.tokenizer.decode(sample.tokens) for sample in drawn)
    assert set(counts) == {"[abc] is", "[abcd] is", "[abcde] is", "[abcdef] is"}
    assert 120 < counts["[abcdef] is"] < 180
    assert all(sample.prompt_length == len(sample.tokens) for sample in drawn)


def test_prompts_that_follow_no_template_are_refused(tmp_path):
    samples = save(tmp_path / "ar.parquet", "abcdef", ar_template="[{explanation}] is")
    with pytest.raises(InputError, match="nothing can be cut"):
        Cuts(samples, 3).check()


def test_cuts_reach_training_but_not_the_held_out_rows_or_a_verbalizer(tiny, tmp_path):
    save(data := tmp_path / "ar.parquet", "[abcdef] is", ar_template="[{explanation}] is")
    flags = ["--nla-hf-model", tiny.model, "--nla-data", data, "--nla-valid-data", data]
    flags += ["--train-iters=1", "--lr=0"]
    cut = "--nla-cut-explanations=1"
    runs = train_each(1, tmp_path, {"whole": flags, "cut": [*flags, cut], "av": [*tiny.flags, cut]})
    assert runs["cut"].logged("mse")[1] != runs["whole"].logged("mse")[1]
    assert runs["cut"].evaluated("mse") == runs["whole"].evaluated("mse") != []
    assert "is for a reconstructor" in runs["av"].error
