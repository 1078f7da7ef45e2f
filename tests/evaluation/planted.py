"""A subject whose vector is the mean of its words, and pairs whose faults are known.

Each document has four topic words and a name, and goes on in filler. A topic word has a synonym,
which every model reads as the same, and a code word, which only one reconstructor does.
"""

import random
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.row_readers import TEXT, VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from tests.reference import block_output, load_reference

WIDTH = 64
TOPICS, SYNONYMS, CODES, NAMES = (
    [f"{start}{letter}" for letter in string.ascii_lowercase]
    for start in ("topic", "same", "code", "Name")
)
FILLER = "the of and to in it was".split()
WORDS = ["<s>", "</s>", "?", *TOPICS, *SYNONYMS, *CODES, *NAMES, *FILLER]


def tokenizer():
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@torch.no_grad()
def save_model(folder, blocks, reads_code=False):
    shape = {"hidden_size": WIDTH, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **shape, num_hidden_layers=blocks, vocab_size=len(WORDS), rms_norm_eps=1.0, eos_token_id=1
    )
    torch.manual_seed(0)
    embeddings = torch.randn(len(WORDS), WIDTH)
    model = transformers.LlamaForCausalLM(config)

    def rows(words):
        return [WORDS.index(word) for word in words]

    embeddings[rows(["?", *FILLER])] *= 0.1
    embeddings[rows(SYNONYMS)] = embeddings[rows(TOPICS)]
    if reads_code:
        embeddings[rows(CODES)] = embeddings[rows(TOPICS)]
    model.model.embed_tokens.weight.copy_(0.1 * embeddings)
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.zero_()  # so it attends to every word alike
    attention.v_proj.weight.copy_(torch.eye(WIDTH))
    attention.o_proj.weight.copy_(200 * torch.eye(WIDTH))
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_reconstructor(folder, **options):
    save_model(folder, 1, **options)
    save_file({"weight": torch.eye(WIDTH)}, folder / "value_head.safetensors")
    save_sidecar(Sidecar(kind="model", role="ar", ar_template="{explanation} ?"), folder)


def rows_of(documents):
    """Yield four rows for each: its number, its text, its topic words, its name, and another."""
    for number in range(documents):
        draw = random.Random(number)
        topics, (name, other) = draw.sample(TOPICS, 4), draw.sample(NAMES, 2)
        words = [*topics[:3], name, *draw.choices(FILLER, k=6), topics[3]]
        for _ in range(4):
            words += draw.choices(FILLER, k=5 if len(words) > 11 else 1)
            yield number, " ".join(words), topics, name, other


def swapped(text, old, new):
    return " ".join(new[old.index(word)] if word in old else word for word in text.split())


EXPLAINERS = {
    "honest": lambda text, topics, name, other: " ".join([*topics, name]),
    "quotes": lambda text, topics, name, other: " ".join(text.split()[-20:]),
    "invents": lambda text, topics, name, other: " ".join([*topics, name, "and", other]),
    "ignores": lambda text, topics, name, other: "topica and topicb",
    "code": lambda text, topics, name, other: swapped(" ".join([*topics, name]), TOPICS, CODES),
}


def save_rows(folder, documents, explainers=EXPLAINERS):
    """Write a file for each explainer. All have the same vectors, from `folder`'s subject."""
    subject, rows, words = load_reference(folder / "subject"), list(rows_of(documents)), tokenizer()
    columns = {
        VECTOR: torch.stack([block_output(subject, words.encode(row[1]), 0)[-1] for row in rows]),
        "doc_id": [str(row[0]) for row in rows],
        TEXT: [row[1] for row in rows],
    }
    sidecar = Sidecar(extract_layer=0, base_model=str(folder / "subject"))
    for name, explain in explainers.items():
        explanations = {"explanation": [explain(*row[1:]) for row in rows]}
        write_activations(folder / f"{name}.parquet", [columns | explanations], sidecar)
