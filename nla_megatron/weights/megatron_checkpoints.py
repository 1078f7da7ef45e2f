"""Megatron checkpoints: what we read from them, and what we add."""

import contextlib
import shutil
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.compat.types import Model
from nla_megatron.console import say
from nla_megatron.data.atomic import atomic_folder, writing
from nla_megatron.data.checkpoint_folder import HF_FILES, holds_checkpoint, tracked
from nla_megatron.errors import InputError, Stopped, WriteError
from nla_megatron.models.architecture import Architecture
from nla_megatron.weights.hugging_face_folder import has_own_head, read_config
from nla_megatron.weights.weight_map import Skips, is_second_name


def copy_hugging_face_files(source: Path, target: Path) -> None:
    """Copy a model's config and tokenizer, and no weights."""
    for file in source.iterdir():
        wanted = file.suffix in (".json", ".txt", ".model", ".jinja")
        if wanted and not file.name.endswith(".index.json"):
            shutil.copyfile(file, target / file.name)
    for file in source.glob("additional_chat_templates/*.jinja"):
        (target / file.parent.name).mkdir(exist_ok=True)
        shutil.copyfile(file, target / file.parent.name / file.name)


def keep_hugging_face_files(
    source: Path, root: Path, tokenizer: Any = None, untied: bool = False
) -> None:
    """Make the checkpoint at `root` complete without the model that it started from."""
    # With no finished checkpoint, what is there is left from a killed run, maybe of another model.
    if not ((root / HF_FILES).exists() and holds_checkpoint(root)):
        with atomic_folder(root / HF_FILES, overwrite=True) as folder:
            copy_hugging_face_files(source, folder)
            if untied or has_own_head(source):  # which the config may deny
                config = read_config(source)
                config.tie_word_embeddings = False
                config.save_pretrained(folder)
            if tokenizer is not None:  # an adapter's own, which may have another chat template
                tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def naming_failures(root: Path, model: Path) -> Iterator[None]:
    """Surround a save, so that a full disk or Ctrl-C is one line that says what `model` keeps."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with writing(root, lambda: what_is_kept(model)):
            yield
    except (CheckpointException, KeyboardInterrupt) as error:
        # torch wraps whatever a rank raised, and some versions lose the disk's own reason.
        wrapped = error.failures.values() if isinstance(error, CheckpointException) else ()
        causes = [cause for cause, _ in wrapped] or [error]
        if any(isinstance(cause, KeyboardInterrupt) for cause in causes):
            say(f"stopped during a save. {what_is_kept(model)}")
            raise Stopped(signal.SIGINT) from None
        cause = " ".join(str(causes[0]).split())
        raise WriteError(
            f"cannot write {root}: is the disk full? torch says {cause!r}. {what_is_kept(model)}"
        ) from None


def what_is_kept(model: Path) -> str:
    if holds_checkpoint(model):
        return f"{tracked(model)} is kept: repeat the command to go on from there."
    return "No checkpoint was saved."


def saved_architecture(iteration: Path) -> Architecture:
    """Return the model that a checkpoint's flags describe."""
    flags = _saved_args(iteration)
    padded = flags.pop("padded_vocab_size")
    return Architecture.of_run(flags | {"vocab_size": flags["vocab_size"] or padded})


def tokenizer_name(iteration: Path) -> str | None:
    args = _saved_args(iteration)
    return args["tokenizer_model"] if args["tokenizer_type"] == "HuggingFaceTokenizer" else None


def stored_dtype(iteration: Path) -> torch.dtype:
    return _saved_args(iteration)["params_dtype"]


def load_checkpoint(chunks: Sequence[Model], iteration: Path, *, blocks: int, skips: Skips) -> None:
    """Fill `chunks`, less what `skips` accepts, from a checkpoint of so many `blocks`."""
    from megatron.core import dist_checkpointing

    from nla_megatron.weights.pieces import shards, stacks_layers

    wanted = [
        shard
        for shard in shards(chunks)
        if not skips(shard.key, shard.data) and not is_second_name(shard.key)
    ]
    one_stack = not hasattr(chunks[0], "encoder")  # an encoder-decoder is never cut
    wanted = [_among(s, blocks) if one_stack and stacks_layers(s) else s for s in wanted]
    targets = [shard.data for shard in wanted]
    request = {"tensors": {str(index): shard for index, shard in enumerate(wanted)}}
    loaded = dist_checkpointing.load(request, str(iteration), validate_access_integrity=False)
    for index, target in enumerate(targets):
        target.copy_(loaded["tensors"][str(index)])


def _among(shard: Any, blocks: int) -> Any:
    """Return `shard` as a part of a stack of so many `blocks`."""
    return replace(
        shard,
        global_shape=(blocks, *shard.global_shape[1:]),
        axis_fragmentations=(blocks, *shard.axis_fragmentations[1:]),
    )


def _saved_args(iteration: Path) -> dict[str, Any]:
    prepare_machine()
    from megatron.core.dist_checkpointing import load_common_state_dict

    if (args := load_common_state_dict(str(iteration)).get("args")) is None:
        raise InputError(f"{iteration} does not record the flags that it was trained with.")
    return vars(args)
