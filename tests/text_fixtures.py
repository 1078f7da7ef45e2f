"""Fixtures for reading and tokenizing files."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from nla_megatron.data import row_store as store
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.prompts.markers import choose_marker, critic_suffix_ids
from nla_megatron.prompts.templates import DEFAULT_AR_TEMPLATE

TEMPLATE = "Explain <concept>{injection_char}</concept>"
CHAT = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def build_tokenizer(*, adds_bos=True, chat="{{ bos_token }}" + CHAT, merges=()):
    """A byte-level BPE in which `ω`, `</` and `>"` are single tokens, as in GPT-2."""
    from transformers import PreTrainedTokenizerFast

    merges = [("Ï", "ī"), ("<", "/"), (">", '"'), *merges]
    words = ["<bos>", "<eos>", "<turn>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocab = {word: i for i, word in enumerate(words + [a + b for a, b in merges])}
    backend = Tokenizer(models.BPE(vocab, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(words[:4])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", 0)]
        )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>"
    )
    tokenizer.chat_template = chat
    return tokenizer


@pytest.fixture(scope="session")
def make_tokenizer():
    return build_tokenizer


@pytest.fixture(scope="session")
def chat_without_bos():
    return CHAT


@pytest.fixture(scope="session")
def tokenizer():
    return build_tokenizer()


@pytest.fixture(scope="session")
def sidecar(tokenizer):
    char, marker = choose_marker(tokenizer, TEMPLATE)
    return Sidecar(
        d_model=2,
        marker=marker,
        injection_char=char,
        av_template=TEMPLATE,
        ar_template=DEFAULT_AR_TEMPLATE,
        critic_suffix_ids=critic_suffix_ids(tokenizer, DEFAULT_AR_TEMPLATE),
    )


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="data.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """Cache even the smallest file, in a folder of this test's own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NLA_CACHE_DIR", str(folder))
    monkeypatch.setattr(store, "CACHE_ABOVE_BYTES", 0)
    return folder
