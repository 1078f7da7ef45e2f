"""Small random T5 models, and what Hugging Face makes of a T5 with vectors in its source."""

import contextlib

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from tests.tiny import WIDTH, tiny_tokenizer

END_IDS = list(range(1, 259, 12))
"""So many that a random model's rows end, and at different times."""


def save_tiny_t5(folder, *, flan):
    """Flan gates its MLP and has a head of its own. The original ties and scales its head."""
    config = transformers.T5Config(
        vocab_size=259,
        d_model=WIDTH,
        d_kv=16,
        d_ff=48,
        num_layers=2,
        num_decoder_layers=3,
        num_heads=4,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=20,
        feed_forward_proj="gated-gelu" if flan else "relu",
        tie_word_embeddings=not flan,
        decoder_start_token_id=0,
        eos_token_id=END_IDS,
    )
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(config)
    if flan:
        model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn(259, WIDTH))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 1 if "relative" in name else 0.1 if "norm" in name else 0.01
            parameter += spread * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def load_t5(name):
    return transformers.T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()


@contextlib.contextmanager
def source_inputs(model, prompts, sites=(), vectors=(), mode="replace", layer=1):
    """Yield the encoder's arguments. `sites` are (row, position) pairs, and `vectors` are final."""
    tokens = pad_sequence([torch.tensor(p) for p in prompts], True, padding_value=-1)
    embeddings = model.shared(tokens.clamp(min=0)).detach()

    def add(block, inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        for site, v in zip(sites, vectors, strict=True):
            hidden[site] += hidden[site].norm() * v / v.norm()

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if mode == "add":
            stack.enter_context(model.encoder.block[layer].register_forward_hook(add))
        else:
            for site, v in zip(sites, vectors, strict=True):
                embeddings[site] = v
        yield {"inputs_embeds": embeddings, "attention_mask": tokens >= 0}


def greedy(model, prompts, *injection, limit):
    with source_inputs(model, prompts, *injection) as inputs:
        # Its cache has as many layers as the encoder, too few for a deeper decoder.
        cached = model.config.num_decoder_layers <= model.config.num_layers
        rows = model.generate(**inputs, use_cache=cached, max_new_tokens=limit)[:, 1:].tolist()
    ends = torch.tensor(model.config.eos_token_id).flatten().tolist()
    return [row[: next((i for i, t in enumerate(row) if t in ends), None)] for row in rows]
