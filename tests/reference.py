"""What Hugging Face computes, with vectors injected by plain indexing."""

import contextlib
import inspect
import sys

import torch
import transformers


def load_reference(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # some versions' default leaves the cap out
    _keep_to_torch(sys.modules[type(model).__module__])
    return model


def _keep_to_torch(module):
    """Where flash-linear-attention is installed, some versions send it tensors on CPU too."""

    def plain(function):
        takes = inspect.signature(function).parameters
        return lambda *args, **given: function(*args, **{n: given[n] for n in given if n in takes})

    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        if hasattr(function := getattr(module, name, None), "__wrapped__"):
            setattr(module, name, plain(inspect.unwrap(function)))


def blocks_of(model):
    base = model.base_model
    return base.h if hasattr(base, "h") else base.layers


@contextlib.contextmanager
def injected(model, tokens, sites, vectors, mode, layer=1):
    """Yield `inputs_embeds` for `tokens` `[B, S]`. `sites` are (row, position) pairs."""
    body = model.base_model

    def look_up(body, args, given):  # a small Gemma 4 needs the ids too
        if getattr(body, "hidden_size_per_layer_input", 0) and given["inputs_embeds"] is not None:
            given = given | {"per_layer_inputs": body.get_per_layer_inputs(tokens, None)}
        return args, given

    with (
        body.register_forward_pre_hook(look_up, with_kwargs=True),
        _injected(model, tokens, sites, vectors, mode, layer) as embeddings,
    ):
        yield embeddings


@contextlib.contextmanager
def _injected(model, tokens, sites, vectors, mode, layer):
    embeddings = model.get_input_embeddings()(tokens).clone()

    def add(block, inputs, hidden):
        if hidden.shape[1] == tokens.shape[1]:  # not a cached decoding step
            hidden = hidden.clone()
            for site, v in zip(sites, vectors, strict=True):
                h = hidden[site].clone()
                hidden[site] = h + h.norm() * v / v.norm()
        return hidden

    if mode == "add":
        with blocks_of(model)[layer].register_forward_hook(add):
            yield embeddings
    else:
        for site, v in zip(sites, vectors, strict=True):
            embeddings[site] = v
        yield embeddings


@torch.no_grad()
def steered_answer(model, tokenizer, ids, layer, shifts, new):
    """Return the greedy continuation, with `shifts`, by position, added to a block's output."""

    def add(block, inputs, hidden):
        if hidden.shape[1] == len(ids):  # not a cached decoding step
            for position, shift in shifts.items():
                hidden[0, position] += shift

    with blocks_of(model)[layer].register_forward_hook(add):
        options = {"max_new_tokens": new, "do_sample": False, "pad_token_id": 1}
        tokens = model.generate(torch.tensor([ids]), **options)[0, len(ids) :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


@torch.no_grad()
def spliced_logits(model, ids, layer, vectors):
    """Return `[S, V]`, with `vectors`, by position, in place of a block's output."""

    def replace(block, inputs, out):
        for position, vector in vectors.items():
            (out[0] if isinstance(out, tuple) else out)[0, position] = vector

    with blocks_of(model)[layer].register_forward_hook(replace):
        return model(torch.tensor([ids])).logits[0]


@torch.no_grad()
def block_output(model, ids, layer):
    """Return `[S, d]`, from a hook on the block: for the last one, before the final norm."""
    seen = []
    with blocks_of(model)[layer].register_forward_hook(lambda _, inputs, out: seen.append(out)):
        model(torch.tensor([ids]))
    return (seen[0][0] if isinstance(seen[0], tuple) else seen[0])[0]
