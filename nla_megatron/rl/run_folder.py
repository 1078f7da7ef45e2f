"""An RL run's checkpoint: both halves, and the one file that says which step is whole."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nla_megatron.console import is_first_rank, say
from nla_megatron.data.atomic import atomic_file, check_writable
from nla_megatron.data.checkpoint_folder import TRACKER, holds_checkpoint
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.rl.rl_job import RlJob
from nla_megatron.rl.trainee import Trainee
from nla_megatron.weights.hugging_face_folder import read_json
from nla_megatron.weights.lora_checkpoint import record_adapters
from nla_megatron.weights.megatron_checkpoints import naming_failures

FORMAT_VERSION = 1
FILE = "rl.json"
HALVES = ("verbalizer", "reconstructor")


@dataclass(frozen=True)
class Position:
    """How far a run has come. With the seed, this is its data position and its random state."""

    step: int = 0
    vectors: int = 0
    rollouts: int = 0

    def after(self, vectors: int, rollouts: int) -> "Position":
        return Position(self.step + 1, self.vectors + vectors, self.rollouts + rollouts)


class RunFolder:
    def __init__(self, job: RlJob) -> None:
        """Refuse a folder that holds another run. `saved` is where this one is to go on from."""
        self._root, self._origin = job.settings.save, _origin(job)
        self.saved, self._is_kept = Position(), True
        if is_first_rank():
            check_writable(self._root / FILE)
        if (self._root / FILE).is_file():
            self._resume(read_json(self._root / FILE))
        elif any(holds_checkpoint(self._root / name) for name in ("", *HALVES)):
            raise InputError(f"{self._root} holds models that are no RL run's. Save elsewhere.")

    def load(self, halves: Sequence[Trainee]) -> None:
        if step := self.saved.step:
            for name, half in zip(HALVES, halves, strict=True):
                half.load(self._iteration(name, step))
            self._point_at(step)  # a kill may have come before the trackers followed
            say(f"resuming from {self._root}, after step {step:,}")

    def save(self, halves: Sequence[Trainee], position: Position, *, keep: bool) -> None:
        """Unless told to `keep` it, the next checkpoint takes this one's place."""
        if position == self.saved:
            return
        with naming_failures(self._root, self._kept):
            for name, half in zip(HALVES, halves, strict=True):
                if is_first_rank():
                    self._prepare(name, half, position.step)
                dist.barrier()
                half.save(self._iteration(name, position.step), position.step)
            dist.barrier()
            if is_first_rank():
                values = {"format_version": FORMAT_VERSION, **asdict(position), "keep": keep}
                with atomic_file(self._root / FILE) as scratch:
                    scratch.write_text(json.dumps(values | {"origin": self._origin}, indent=1))
            self._point_at(position.step)
        if is_first_rank() and not self._is_kept:
            for name in HALVES:
                shutil.rmtree(self._iteration(name, self.saved.step), ignore_errors=True)
        dist.barrier()  # a rank that went on to fail would end the first one in mid-write
        self.saved, self._is_kept = position, keep
        say(f"saved step {position.step:,} in {self._root}")

    def _resume(self, values: dict[str, Any]) -> None:
        try:
            if values["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self._root} is from a later release. Upgrade nla-megatron.")
            self.saved = Position(values["step"], values["vectors"], values["rollouts"])
            self._is_kept, was = values["keep"], values["origin"]
            changed = [name for name, value in self._origin.items() if was[name] != value]
        except (KeyError, TypeError) as error:
            raise InputError(f"cannot read {self._root / FILE}: it lacks {error}.") from None
        if changed:
            raise InputError(
                f"{self._root} holds a run with another {' and '.join(changed)}. Repeat its "
                f"command to resume it. To start anew from its halves, name those, and --save "
                "elsewhere."
            )

    def _prepare(self, name: str, trainee: Trainee, step: int) -> None:
        shutil.rmtree(iteration := self._iteration(name, step), ignore_errors=True)  # a killed save
        iteration.mkdir(parents=True)
        trainee.half.source.keep_files(iteration.parent)
        record_adapters(trainee.half.adapters, iteration.parent)
        save_sidecar(trainee.half.sidecar, iteration.parent)

    def _point_at(self, step: int) -> None:
        """Make each half's folder a model like any other run's."""
        for name in HALVES if is_first_rank() else ():
            with atomic_file(self._root / name / TRACKER) as scratch:
                scratch.write_text(str(step))

    def _iteration(self, name: str, step: int) -> Path:
        return self._root / name / f"iter_{step:07d}"

    def _kept(self) -> str:
        if self.saved.step:
            return f"Step {self.saved.step:,} is kept: repeat the command to go on from there."
        return "No checkpoint was saved."


def _origin(job: RlJob) -> dict[str, str]:
    """Return what a resumed run must share with its start, by their names in a message."""
    rows, injection = job.train, job.verbalizer.sidecar
    checksum = hashlib.sha256(str(len(rows.numbers)).encode())
    for row in rows.numbers[:: len(rows.numbers) // 16 + 1]:
        checksum.update(rows.samples[row].vectors.tobytes())
    adapters = job.verbalizer.adapters
    return {
        "verbalizer": job.verbalizer.source.weights_checksum,
        "reconstructor": job.reconstructor.source.weights_checksum,
        "data file": checksum.hexdigest()[:12],
        "injection": f"{injection.mode} {injection.inject_layer} {injection.injection_scale}",
        "LoRA setting": str(adapters.lora) if adapters else "all weights",
        "seed": str(job.settings.seed),
        "--use-distributed-optimizer": str(job.verbalizer.optimization.use_distributed_optimizer),
    }
