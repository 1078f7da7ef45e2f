"""The folder of a `train` or `rl` run: who may write it, what it is a run of, and what stays.

Each checkpoint is marked as temporary before it is written. One that is to be kept loses its mark
once it is finished. Only marked checkpoints are ever deleted, so a kill at any point leaves a state
that the next start can put in order.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist

from nla_megatron.console import is_first_rank, say
from nla_megatron.data import checkpoint_folder as checkpoints
from nla_megatron.data.atomic import atomic_file, holding
from nla_megatron.data.disk_cache import digest
from nla_megatron.errors import InputError
from nla_megatron.weights.hugging_face_folder import read_json
from nla_megatron.weights.megatron_checkpoints import naming_failures

FORMAT_VERSION = 2
TRAIN_RECORD, RL_RECORD = "run.json", "rl.json"

type Record = dict[str, Any]
"""What a run's JSON file holds. `origin` has what a resumed run must share with its start."""


class RunFolder:
    """`halves` are the folders of an RL run's models. A `train` run's one model is in `root`."""

    def __init__(self, root: Path, halves: tuple[str, ...] = ()) -> None:
        self.root, self._has_halves = root, bool(halves)
        self.models = [root / name for name in halves] or [root]
        self._file = root / (RL_RECORD if halves else TRAIN_RECORD)
        self.record: Record = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[Self]:
        """Keep other jobs out, and finish or undo the save that a kill cut short."""
        with holding(self.root / "run", self.root):
            if self._has_halves or checkpoints.holds_checkpoint(self.root):
                self.record = read_record(self._file)
            has_models = any(map(checkpoints.holds_checkpoint, [self.root, *self.models]))
            if self._has_halves and has_models and not self.step:
                raise InputError(f"{self.root} holds models that are no RL run's. Save elsewhere.")
            self.tidy(after_a_kill=True)
            yield self

    @property
    def step(self) -> int:
        """Of the last whole checkpoint. Two halves are whole once the record names their step."""
        if self._has_halves:
            return self.record.get("step", 0)
        return checkpoints.tracked_step(self.root) or 0

    @property
    def wandb_names(self) -> dict[str, str]:
        """W&B joins runs that have one id, so folders of one name get different ids."""
        path = self.root.resolve()
        return {"wandb_exp_name": path.name, "wandb_run_id": digest(str(path))}

    def begin_save(self, step: int, *, keep: bool) -> None:
        """Unless told to `keep` this checkpoint, a later one takes its place."""
        with naming_failures(self.root, self.models[0]):
            for model in self.models if is_first_rank() else ():
                checkpoints.mark_temporary(checkpoints.iteration_in(model, step), keep=keep)
        dist.barrier()

    def write(self, **changes: Any) -> None:
        self.record |= changes
        write_record(self._file, self.record)

    def end_save(self) -> None:
        """Call this once the checkpoint is whole."""
        self.tidy()
        say(f"saved step {self.step:,} in {self.root}")

    def tidy(self, *, after_a_kill: bool = False) -> None:
        """Make each model's folder name the last whole checkpoint, and delete what it replaced."""
        step = self.step
        spared = (step, self.record.get("best", {}).get("step"), self.record.get("last_good"))
        for model in self.models if is_first_rank() else ():
            if step:
                checkpoints.track(model, step)
            if after_a_kill:
                checkpoints.drop_stale_train_state(model)
            for number, is_to_keep in checkpoints.temporary_in(model):
                iteration = checkpoints.iteration_in(model, number)
                if number <= step and is_to_keep:
                    checkpoints.keep(iteration)
                elif number not in spared and (number < step or after_a_kill):
                    checkpoints.delete_unless_read(iteration)


def read_record(file: Path) -> Record:
    record = read_json(file) if file.is_file() else {"format_version": FORMAT_VERSION}
    if not isinstance(version := record.pop("format_version", None), int):
        raise InputError(f"cannot read {file}: it lacks its format_version.")
    if version > FORMAT_VERSION:
        raise InputError(f"{file} is from a later release. Upgrade nla-megatron.")
    return record


def write_record(file: Path, record: Record) -> None:
    if is_first_rank():
        with atomic_file(file) as scratch:
            scratch.write_text(json.dumps({"format_version": FORMAT_VERSION} | record, indent=1))


def check_origin(root: Path, record: Record, origin: dict[str, str], advice: str) -> None:
    """Refuse to resume another run. The keys of `origin` are the words that the message uses."""
    was = record.get("origin", {})
    if changed := [name for name, value in origin.items() if was.get(name, value) != value]:
        raise InputError(
            f"{root} holds a run with another {' and '.join(changed)}. Repeat its command to "
            f"resume it. {advice}"
        )
