"""One whole tensor at a time, between Hugging Face's names and shapes and Megatron's."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nla_megatron.models.architecture import Architecture
from nla_megatron.models.family import Names

LM_HEAD, VALUE_HEAD = "lm_head.weight", "value_head.weight"
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"

type Skips = Callable[[str, Tensor], bool]
"""Given a tensor of a model and its name, says whether loading is to leave it alone."""


class WeightMap:
    """`names` gives the Hugging Face tensors, without the base model's prefix, in each of ours."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture, self._family = architecture, architecture.naming
        self.names = {ours: [theirs] for ours, theirs in self._family.outer.items()}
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
        family, flags = self._family, self._architecture.flags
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
        return name in (EMBEDDING, OUTPUT) and self.names[name] != [VALUE_HEAD]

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
        sizes = self._fused_sizes(name)
        # The caller reports a tensor of the wrong size, which reordering would hide.
        return whole[self._grouped_order(sizes)] if len(whole) == sum(sizes) else whole

    def split_rows(self, name: str, whole: Tensor) -> Sequence[Tensor]:
        count = len(self.names[name])
        if sizes := self._fused_sizes(name):
            whole = whole[self._grouped_order(sizes).argsort()]
        return whole.split(sizes) if len(sizes) == count else whole.chunk(count)

    @functools.cached_property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each Hugging Face layer that can have an adapter."""
        flags, width = self._architecture.flags, self._architecture.width
        heads = flags["num_attention_heads"] * self._channels()
        found: dict[str, tuple[int, int]] = {}
        for name, theirs in self.names.items():
            path, is_weight, expert = name.partition(".weight")
            inner = flags["moe_ffn_hidden_size" if expert else "ffn_hidden_size"]
            inner *= 2 if self._architecture.is_gated and len(theirs) == 1 and "fc1" in path else 1
            fused = self._fused_sizes(name)
            fused = fused if len(theirs) > 1 else [sum(fused)]
            shapes = {
                "linear_qkv": [(rows, width) for rows in fused],
                "linear_kv": [(rows, width) for rows in fused],
                "linear_q": [(heads, width)],
                "linear_proj": [(width, heads)],
                "linear_fc1": [(inner, width)] * len(theirs),
                "linear_fc2": [(width, inner)],
                "router": [(flags.get("num_experts") or 0, width)],
            }.get(path.rpartition(".")[2])
            if is_weight and shapes:
                found |= dict(zip(map(layer_of, theirs), shapes, strict=True))
        return found

    def _turn(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.t() if self._family.transposed and ".layers." in name else tensor

    def _query_groups(self) -> int:
        flags = self._architecture.flags
        is_grouped = flags.get("group_query_attention")
        return flags["num_query_groups" if is_grouped else "num_attention_heads"]

    def _channels(self) -> int:
        flags = self._architecture.flags
        return flags.get("kv_channels") or flags["hidden_size"] // flags["num_attention_heads"]

    def _fused_sizes(self, name: str) -> list[int]:
        """Return the rows of each of Q, K and V that the tensor holds, if it fuses them."""
        heads, groups = self._architecture.flags["num_attention_heads"], self._query_groups()
        sizes = [count * self._channels() for count in (heads, groups, groups)]
        layer = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
        return {"linear_qkv": sizes, "linear_kv": sizes[1:]}.get(layer, [])

    def _grouped_order(self, sizes: list[int]) -> Tensor:
        """Megatron keeps each query group's Q, K and V rows together, so that shards hold all."""
        rows = torch.arange(sum(sizes)).split(sizes)
        return torch.cat([part.view(self._query_groups(), -1) for part in rows], dim=1).flatten()


def layer_of(tensor: str) -> str:
    return tensor.removesuffix(".weight")


def is_second_name(name: str) -> bool:
    """`T5Model` lists its output layer twice."""
    return name.startswith("lm_head.output_layer.")
