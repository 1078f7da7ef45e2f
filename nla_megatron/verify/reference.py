"""The answer to compare with: one rank, fp32, a sample at a time, injected by plain indexing.

It shares no plan, hook, packing or loss code with training.
"""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.compat.devices import device
from nla_megatron.compat.types import Model
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.builder import Blueprint, build_model
from nla_megatron.models.lora_settings import Lora
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.layout import Layout
from nla_megatron.verify.toy_problem import SCALE, VOCAB_SIZE, fill_weights
from nla_megatron.weights.pieces import pieces


@dataclass(frozen=True)
class Reference:
    loss: float
    gradients: dict[str, Tensor]


def compute_reference(
    args: Namespace, samples: Sequence[Sample], sidecar: Sidecar, lora: Lora | None
) -> Reference:
    """Every rank computes all of it, alone."""
    one_rank = Layout(transformer_impl="local", dtype=torch.float32)
    # The local spec ignores the attention's back end, but a process may name only one.
    back_end = ("attention_backend", "flash_attention_version")
    running = {name: getattr(args, name) for name in back_end}
    architecture = Architecture.of_run(vars(args))
    model = build_model(Blueprint(architecture, one_rank, lora=lora, flags=running)).train()
    fill_weights([model], torch.bfloat16 if args.bf16 else torch.float32)

    count = sum(len(sample.tokens) - sample.prompt_length for sample in samples)
    loss = sum(_response_loss(model, sample, sidecar) for sample in samples) / count
    assert isinstance(loss, Tensor)
    loss.backward()

    gradients: dict[str, Tensor] = {}
    for piece in pieces([model], lambda p: torch.zeros_like(p) if p.grad is None else p.grad):
        gradients.setdefault(piece.name, torch.zeros(piece.shape))[piece.where] = piece.data.cpu()
    return Reference(loss.item(), gradients)


def _response_loss(model: Model, sample: Sample, sidecar: Sidecar) -> Tensor:
    tokens = torch.tensor([sample.tokens], device=device())
    vectors = torch.tensor(sample.vectors, device=device())

    def replace(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
        embeddings, config = embeddings.clone(), model.config
        norm = SCALE / (config.mup_embedding_mult if config.use_mup else 1)
        for site, vector in zip(sample.sites, vectors, strict=True):
            embeddings[0, site] = norm * vector / vector.norm()
        return embeddings

    def add(module: Any, inputs: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        hidden = output[0].clone()
        for site, vector in zip(sample.sites, vectors, strict=True):
            hidden[site, 0] += output[0][site, 0].norm() * vector / vector.norm()
        return hidden, output[1]

    if sidecar.mode == "replace":
        hook = model.embedding.word_embeddings.register_forward_hook(replace)
    else:
        hook = model.decoder.layers[sidecar.inject_layer].register_forward_hook(add)
    with hook:
        logits = model(tokens, torch.arange(tokens.shape[1], device=device())[None], None)
    response = sample.prompt_length
    predictions = logits[0, response - 1 : -1, :VOCAB_SIZE]
    return F.cross_entropy(predictions, tokens[0, response:], reduction="sum")
