"""One whole tensor at a time, between Hugging Face's names and shapes and Megatron's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nla_megatron.models.architecture import Architecture

LM_HEAD, VALUE_HEAD = "lm_head.weight", "value_head.weight"
_OUTPUT = "output_layer.weight"
_VOCABULARY = ("embedding.word_embeddings.weight", _OUTPUT)


class WeightMap:
    """`names` gives the Hugging Face tensors, without the base model's prefix, in each of ours."""

    def __init__(self, architecture: Architecture) -> None:
        assert architecture.family is not None
        self._architecture, self._family = architecture, architecture.family
        self.names = {ours: [theirs] for ours, theirs in self._family.outer.items()}
        for block in range(architecture.blocks):
            for ours, theirs in self._family.block.items():
                self.names[f"decoder.layers.{block}.{ours}"] = [
                    f"{self._family.block_prefix}.{block}.{name}" for name in theirs.split()
                ]
        if architecture.has_value_head:
            self.names = {k: v for k, v in self.names.items() if "final_layernorm" not in k}
            self.names[_OUTPUT] = [VALUE_HEAD]
        elif architecture.flags["untie_embeddings_and_output_weights"]:
            self.names[_OUTPUT] = [LM_HEAD]

    def has_vocabulary_rows(self, name: str) -> bool:
        return name in _VOCABULARY and self.names[name] != [VALUE_HEAD]

    def to_megatron(self, name: str, tensors: Sequence[Tensor]) -> Tensor:
        whole = torch.cat([self._turn(name, tensor) for tensor in tensors])
        return whole[self._qkv_order()] if _is_qkv(name) else whole

    def to_hugging_face(self, name: str, whole: Tensor) -> dict[str, Tensor]:
        theirs = self.names[name]
        if self.has_vocabulary_rows(name):
            whole = whole[: self._architecture.vocab_size]
        if _is_qkv(name):
            whole = whole[self._qkv_order().argsort()]
        parts = whole.split(self._qkv_sizes()) if len(theirs) == 3 else whole.chunk(len(theirs))
        return {
            key: self._turn(name, part).clone(memory_format=torch.contiguous_format)
            for key, part in zip(theirs, parts, strict=True)
        }

    def _turn(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.t() if self._family.transposed and ".layers." in name else tensor

    def _query_groups(self) -> int:
        flags = self._architecture.flags
        return flags.get("num_query_groups", flags["num_attention_heads"])

    def _qkv_sizes(self) -> list[int]:
        flags = self._architecture.flags
        heads, groups = flags["num_attention_heads"], self._query_groups()
        channels = flags.get("kv_channels", flags["hidden_size"] // heads)
        return [heads * channels, groups * channels, groups * channels]

    def _qkv_order(self) -> Tensor:
        """Megatron keeps each query group's Q, K and V rows together, so that shards hold all."""
        sizes = self._qkv_sizes()
        rows = torch.arange(sum(sizes)).split(sizes)
        return torch.cat([part.view(self._query_groups(), -1) for part in rows], dim=1).flatten()


def _is_qkv(name: str) -> bool:
    return name.endswith(("linear_qkv.weight", "linear_qkv.bias"))
