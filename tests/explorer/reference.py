"""What Hugging Face's own forward pass makes of the tiny models."""

import functools

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.explorer.study import LAYER, NEW_TOKENS
from tests.reference import block_output, load_reference, steered_answer
from tests.tiny import tiny_tokenizer, tiny_tokenizer_with_bos

SUBJECT_TOKENIZER, TOKENIZER = tiny_tokenizer_with_bos(), tiny_tokenizer()

model_in = functools.cache(load_reference)


def ids_of(text):
    """A rendered chat starts with its own BOS."""
    return SUBJECT_TOKENIZER.encode(text, add_special_tokens=not text.startswith("<s>"))


@functools.cache
def vector_after(folder, text, layer=LAYER):
    return block_output(model_in(folder / "base"), ids_of(text), layer)[-1]


@functools.cache
def reconstructed(folder, explanation, ar="ar", tag=""):
    ids = TOKENIZER.encode(f"{tag}<t>{explanation}</t> means")
    head = load_file(folder / ar / "value_head.safetensors")["weight"]
    return head @ block_output(model_in(folder / ar), ids, LAYER)[-1]


def cosine(folder, explanation, text, ar="ar", layer=LAYER, tag=""):
    """Return the score of `explanation` for the last token of `text`. `tag` starts the prompt."""
    vectors = reconstructed(folder, explanation, ar, tag), vector_after(folder, text, layer)
    return F.cosine_similarity(*vectors, 0).item()


def shift_of(folder, original, edited, text, ar="ar", layer=LAYER):
    both = torch.stack([reconstructed(folder, words, ar) for words in (original, edited)])
    before, after = F.normalize(both)
    return vector_after(folder, text, layer).norm() * (after - before)


def continued(folder, text, shifts=None, layer=LAYER, new=NEW_TOKENS):
    model = model_in(folder / "base")
    return steered_answer(model, SUBJECT_TOKENIZER, ids_of(text), layer, shifts or {}, new)
