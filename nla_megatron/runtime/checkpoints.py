"""Megatron checkpoint folders: what we read from them, and what we add."""

import dataclasses
import shutil
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.errors import InputError
from nla_megatron.formats.atomic import atomic_folder
from nla_megatron.formats.paths import HF_FILES
from nla_megatron.models.families import Flags
from nla_megatron.models.stored import has_own_head, read_config
from nla_megatron.models.weights import is_second_name

TRACKER = "latest_checkpointed_iteration.txt"

_SHAPE_FLAGS = """group_query_attention hybrid_layer_pattern max_position_embeddings num_experts
padded_vocab_size position_embedding_type quick_geglu rope_scaling_factor rotary_base rotary_percent
rotary_seq_len_interpolation_factor spec squared_relu swiglu untie_embeddings_and_output_weights
use_rope_scaling vocab_size nla_* yarn_* decoder_num_layers relative_attention_*""".split()
"""The flags that shape a model besides `TransformerConfig`'s fields."""

_RUN_FLAGS = """*recompute* *cuda_graph* *fusion* *offload* *pipeline* *_parallel* *cp_* fp8* fp4*
*dtype transformer_impl attention_backend distribute_saved_activations moe_grouped_gemm
init_model_with_meta_device""".split()
"""The fields that say how a model was run, and not what it is."""


def latest(folder: Path) -> Path | None:
    """Return the newest finished iteration in a checkpoint folder, or `folder` if it is one."""
    if (folder / ".metadata").is_file():
        return folder
    if not (folder / TRACKER).is_file():
        return None
    mark = (folder / TRACKER).read_text().strip()
    iteration = folder / (f"iter_{int(mark):07d}" if mark.isdigit() else mark)
    if not (iteration / ".metadata").is_file():
        raise InputError(
            f"{folder / TRACKER} says {mark!r}, but {iteration} is not a finished torch_dist "
            "checkpoint. Name an iteration's folder, or convert it with --ckpt-convert-format."
        )
    return iteration


def root_of(iteration: Path) -> Path:
    return iteration.resolve().parent


def hugging_face_files(iteration: Path) -> Path | None:
    folder = root_of(iteration) / HF_FILES
    return folder if folder.is_dir() else None


def copy_hugging_face_files(source: Path, target: Path) -> None:
    """Copy a model's config and tokenizer, and no weights."""
    for file in source.iterdir():
        wanted = file.suffix in (".json", ".txt", ".model", ".jinja")
        if wanted and not file.name.endswith(".index.json"):
            shutil.copyfile(file, target / file.name)


def keep_hugging_face_files(source: Path, root: Path) -> None:
    """Make the checkpoint at `root` complete without the model that it started from."""
    # With no finished checkpoint, what is there is left from a killed run, maybe of another model.
    if not ((root / HF_FILES).exists() and (root / TRACKER).exists()):
        with atomic_folder(root / HF_FILES, overwrite=True) as folder:
            copy_hugging_face_files(source, folder)
            if has_own_head(source):  # which the config may deny, and only the weights showed
                read_config(source).save_pretrained(folder)


def saved_flags(iteration: Path) -> Flags:
    """Return the flags that shape the model in a checkpoint."""
    args = _saved_args(iteration)
    from megatron.core import ModelParallelConfig
    from megatron.core.transformer import MLATransformerConfig

    def names(config: type) -> set[str]:
        return {field.name for field in dataclasses.fields(config)}

    fields = names(MLATransformerConfig) - names(ModelParallelConfig)
    shape = [name for name in fields if not any(fnmatch(name, flag) for flag in _RUN_FLAGS)]
    flags = {
        name: value
        for name, value in args.items()
        if name in shape or any(fnmatch(name, flag) for flag in _SHAPE_FLAGS)
    }
    padded = flags.pop("padded_vocab_size")
    return flags | {"vocab_size": flags["vocab_size"] or padded}


def tokenizer_name(iteration: Path) -> str | None:
    args = _saved_args(iteration)
    return args["tokenizer_model"] if args["tokenizer_type"] == "HuggingFaceTokenizer" else None


def stored_dtype(iteration: Path) -> torch.dtype:
    return _saved_args(iteration)["params_dtype"]


def load_weights(chunks: Sequence[Any], iteration: Path, *, blocks: int, skip: str | None) -> None:
    """Fill `chunks`, but for the tensor `skip`, from a checkpoint of at least as many `blocks`."""
    from megatron.core import dist_checkpointing

    from nla_megatron.models.pieces import shards, stacks_layers

    wanted = [
        shard for shard in shards(chunks) if shard.key != skip and not is_second_name(shard.key)
    ]
    one_stack = not hasattr(chunks[0], "encoder")  # an encoder-decoder is never cut
    for shard in wanted:
        if stacks_layers(shard) and one_stack:
            shard.global_shape = (blocks, *shard.global_shape[1:])
            shard.axis_fragmentations = (blocks, *shard.axis_fragmentations[1:])
    targets = [shard.data for shard in wanted]
    request = {"tensors": {str(index): shard for index, shard in enumerate(wanted)}}
    loaded = dist_checkpointing.load(request, str(iteration), validate_access_integrity=False)
    for index, target in enumerate(targets):
        target.copy_(loaded["tensors"][str(index)])


def _saved_args(iteration: Path) -> dict[str, Any]:
    prepare_machine()
    from megatron.core.dist_checkpointing import load_common_state_dict

    if (args := load_common_state_dict(str(iteration)).get("args")) is None:
        raise InputError(f"{iteration} does not record the flags that it was trained with.")
    return vars(args)
