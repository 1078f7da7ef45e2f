"""One whole tensor at a time, between Hugging Face's names and shapes and Megatron's."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nla_megatron.models.architecture import Architecture
from nla_megatron.models.family import Names
from nla_megatron.models.fused_rows import FusedRows, fused_rows, head_width

LM_HEAD, VALUE_HEAD = "lm_head.weight", "value_head.weight"
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"

type Skips = Callable[[str, Tensor], bool]
"""Given a tensor of a model and its name, says whether loading is to leave it alone."""


class WeightMap:
    """`names` gives the Hugging Face tensors, without the base model's prefix, in each of ours."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture, self._family = architecture, architecture.naming
        outer = {**self._family.outer, **self._family.more_outer(architecture.all_flags)}
        self.names = {ours: [theirs] for ours, theirs in outer.items()}
        self._add_stack("decoder", self._family.block_prefix, self._decoder_tables())
        self._add_stack(
            "encoder", "encoder.block", [self._family.encoder_block] * architecture.blocks
        )
        if architecture.has_value_head:
            self.names = {k: v for k, v in self.names.items() if "final_layernorm" not in k}
            self.names[OUTPUT] = [VALUE_HEAD]
        elif architecture.flags["untie_embeddings_and_output_weights"]:
            self.names[OUTPUT] = [LM_HEAD]

    def _decoder_tables(self) -> Sequence[Names]:
        family, flags = self._family, self._architecture.all_flags
        if family.blocks:
            return family.blocks(flags)
        return [family.block] * (flags.get("decoder_num_layers") or flags["num_layers"])

    def _add_stack(self, stack: str, prefix: str, tables: Sequence[Names]) -> None:
        for block, table in enumerate(tables):
            for ours, theirs in table.items():
                self.names[f"{stack}.layers.{block}.{ours}"] = [
                    f"{prefix}.{block}.{name}" for name in theirs.split()
                ]

    def has_vocabulary_rows(self, name: str) -> bool:
        is_table = name.endswith(".word_embeddings.weight") or name == OUTPUT
        return is_table and self.names[name] != [VALUE_HEAD]

    def vocabulary_tensors(self) -> tuple[str, str]:
        """Return Hugging Face's names for the embedding and the LM head."""
        return self.names[EMBEDDING][0], LM_HEAD

    def to_megatron(self, name: str, tensors: Sequence[Tensor]) -> Tensor:
        return self.fuse_rows(name, [self._turn(name, tensor) for tensor in tensors])

    def to_hugging_face(self, name: str, whole: Tensor) -> dict[str, Tensor]:
        if self.has_vocabulary_rows(name):
            whole = whole[: self._architecture.vocab_size]
        return {
            key: self._turn(name, part).clone(memory_format=torch.contiguous_format)
            for key, part in zip(self.names[name], self.split_rows(name, whole), strict=True)
        }

    def fuse_rows(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        """Join the rows of Hugging Face's layers, in the order that Megatron's one layer has."""
        # Joining copies, and a lone tensor should stay mapped: each rank reads only its shard.
        whole = torch.cat(list(parts)) if len(parts) > 1 else parts[0]
        fused = self._fused(name)
        # The caller reports a tensor of the wrong size, which reordering would hide.
        return whole[fused.order] if fused and len(whole) == len(fused.order) else whole

    def split_rows(self, name: str, whole: Tensor) -> Sequence[Tensor]:
        count = len(self.names[name])
        if fused := self._fused(name):
            whole = whole[fused.order.argsort()]
        return whole.split(fused.sizes) if fused and count > 1 else whole.chunk(count)

    @functools.cached_property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each Hugging Face layer that can have an adapter."""
        found: dict[str, tuple[int, int]] = {}
        own = self._family.linear_shapes(self._architecture.all_flags)
        for name, theirs in self.names.items():
            layers = [layer_of(tensor) for tensor in theirs]
            if shapes := [own[x] for x in layers if x in own] or self._shapes(name, len(layers)):
                found |= dict(zip(layers, shapes, strict=True))
        return found

    def _shapes(self, name: str, count: int) -> list[tuple[int, int]]:
        """Return those of the `count` linear layers in a tensor, if that is what it holds."""
        flags, width = self._architecture.flags, self._architecture.width
        path, is_weight, expert = name.partition(".weight")
        heads = flags["num_attention_heads"] * head_width(flags)
        kind = "moe_ffn_hidden_size" if expert else "ffn_hidden_size"
        inner = flags["moe_shared_expert_intermediate_size" if "shared_experts" in path else kind]
        match path.rpartition(".")[2]:
            case "gate_weight":
                return [(1, width)]
            case _ if not is_weight:
                return []
            case "linear_qkv" | "linear_kv" | "in_proj" if fused := self._fused(name):
                return [
                    (rows, width) for rows in (fused.sizes if count > 1 else [len(fused.order)])
                ]
            case "linear_q":
                return [(heads, width)]
            case "linear_proj":
                return [(width, heads)]
            case "out_proj":
                return [(width, flags["linear_num_value_heads"] * flags["linear_value_head_dim"])]
            case "linear_fc1":
                return [(inner * (1 + self._architecture.is_gated) // count, width)] * count
            case "linear_fc2":
                return [(width, inner)]
            case "router":
                return [(flags["num_experts"], width)]
        return []

    def _turn(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.t() if self._family.transposed and ".layers." in name else tensor

    def _fused(self, name: str) -> FusedRows | None:
        layer = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
        return fused_rows(layer, self._architecture.flags)


def layer_of(tensor: str) -> str:
    return tensor.removesuffix(".weight")


def is_second_name(name: str) -> bool:
    """`T5Model` lists its output layer twice."""
    return name.startswith("lm_head.output_layer.")
