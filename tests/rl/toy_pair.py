"""A tiny NLA with room to improve: four kinds of vector, and a verbalizer that often guesses."""

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from tests.adapters import save_easy_reconstructor, with_adapter
from tests.launch import skip_in_the_quick_tier
from tests.reference import block_output, injected, load_reference
from tests.tiny import AR_TEMPLATE, WIDTH, save_tiny_model, tiny_sidecar, tiny_vectors

KINDS, NAMES = tiny_vectors(4, seed=7), "abcd"
OPEN, CLOSE = "<explanation>\n", "\n</explanation>"
PROMPTS = ["<c><INJECT></c> is", "so <c><INJECT></c> is"]
MODES = {"replace": {"mode": "replace"}, "add": {"mode": "add", "inject_layer": 1}}
FAMILIES = {"qwen3_5_text": "add", "gemma4_unified_text": "replace"}
"""Besides Llama, and the mode that each is tried in."""


def vectors_of(count, seed):
    kinds = np.random.default_rng(seed).integers(4, size=count)
    return KINDS[kinds] + 0.2 * tiny_vectors(count, seed), kinds


def prompt_ids(tokenizer, prompt):
    """Return the ids, and the site."""
    ids = tokenizer.encode(f"<s>user\n{prompt.replace('<INJECT>', 'ω')}</s><s>assistant\n")
    return ids, ids.index(tokenizer.encode("ω")[0])


def save_pair(folder):
    skip_in_the_quick_tier()  # now, and not after a minute of training
    for mode, fields in MODES.items():
        save_toy_verbalizer(folder / mode, mode)
        save_sidecar(tiny_sidecar(kind="model", role="av", **fields), folder / mode)
    save_toy_reconstructor(folder / "ar")
    for half in (*MODES, "ar"):
        save_mild_adapter(folder / f"{half} adapter", folder / half)
    # On the verbalizer's base, as when both halves are adapters of their subject.
    save_easy_reconstructor(folder / "ar on add", folder / "add")
    fields = {"d_model": WIDTH, "ar_template": AR_TEMPLATE, "base_model": str(folder / "add")}
    save_sidecar(Sidecar(**fields), folder / "ar on add")
    for name, rows, seed in (("rl", 96, 1), ("rl_held_out", 192, 2)):
        columns = {
            "activation_vector": vectors_of(rows, seed)[0],
            "prompt": [[{"role": "user", "content": PROMPTS[row % 2]}] for row in range(rows)],
            "detokenized_text_truncated": [f"text {row}" for row in range(rows)],
        }
        write_activations(folder / f"{name}.parquet", [columns], tiny_sidecar(stage="rl"))
    return folder


@torch.no_grad()
def save_mild_adapter(folder, base):
    """It leaves most answers well formed. Of q, k and v, it adapts two."""
    model = with_adapter(load_reference(str(base)), exclude_modules=["k_proj"])
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter *= 0.1
    model.save_pretrained(folder, save_embedding_layers=False)


def save_toy_verbalizer(folder, mode, family="llama", steps=100):
    """Half of its labels are right. Some go on with a marker, and some never close their tag."""
    save_tiny_model(folder, family, vocab_size=261)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([OPEN, CLOSE])
    tokenizer.save_pretrained(folder)
    model, random = load_reference(folder), np.random.default_rng(0)
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for step in range(steps):
        ids, site = prompt_ids(tokenizer, PROMPTS[step % 2])
        vectors, kinds = vectors_of(16, 100 + step)
        said = np.where(random.random(16) < 0.4, kinds, random.integers(4, size=16))
        ends = random.choice([CLOSE, f"ω{CLOSE}", ""], 16, p=[0.7, 0.2, 0.1])
        answers = [f"{OPEN}{NAMES[kind]}{end}</s>" for kind, end in zip(said, ends, strict=True)]
        rows = [torch.tensor(ids + tokenizer.encode(answer)) for answer in answers]
        labels = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
        tokens, labels[:, : len(ids)] = labels.clamp(min=0), -100
        sites, scaled = [(row, site) for row in range(16)], 5 * F.normalize(torch.tensor(vectors))
        with injected(model, tokens, sites, scaled, mode) as embeddings:
            model(inputs_embeds=embeddings, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def save_toy_reconstructor(folder, family="llama", **options):
    """Blocks 0 to 2, with the head that turns each name into its kind's vector."""
    save_tiny_model(folder, family, num_hidden_layers=3, initializer_range=0.2, **options)
    model, tokenizer = load_reference(folder), transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [AR_TEMPLATE.format(explanation=name + end) for end in ("", "ω") for name in NAMES]
    states = torch.stack([block_output(model, tokenizer.encode(p), 2)[-1] for p in prompts])
    head = torch.tensor(KINDS).repeat(2, 1).T @ torch.linalg.pinv(states.T)
    save_file({"weight": head.contiguous()}, folder / "value_head.safetensors")
    save_sidecar(Sidecar(kind="model", role="ar", d_model=WIDTH, ar_template=AR_TEMPLATE), folder)
