"""Saving and loading an RL run: both halves, and the record that says which step is whole."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch.distributed as dist

from nla_megatron.console import is_first_rank, say
from nla_megatron.data import checkpoint_folder
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.rl.job import RlJob
from nla_megatron.rl.trainee import Trainee
from nla_megatron.training.run_folder import RL_RECORD, RunFolder, check_origin
from nla_megatron.weights.lora_checkpoint import record_adapters
from nla_megatron.weights.megatron_checkpoints import naming_failures

HALVES = ("verbalizer", "reconstructor")


@dataclass(frozen=True)
class Position:
    """How far a run has come. With the seed, this is its data position and its random state."""

    step: int = 0
    vectors: int = 0
    rollouts: int = 0

    def after(self, vectors: int, rollouts: int) -> "Position":
        return Position(self.step + 1, self.vectors + vectors, self.rollouts + rollouts)


class Checkpoints:
    def __init__(self, job: RlJob, folder: RunFolder) -> None:
        """Refuse a folder that holds another run. `saved` is where this one is to go on from."""
        self._folder, self._origin, self.saved = folder, _origin(job), Position()
        advice = "To start anew from its halves, name those, and --save elsewhere."
        check_origin(folder.root, folder.record, self._origin, advice)
        try:
            if folder.step:
                self.saved = Position(*(folder.record[field.name] for field in fields(Position)))
        except KeyError as error:
            raise InputError(f"cannot read {folder.root / RL_RECORD}: it lacks {error}.") from None

    def load(self, halves: Sequence[Trainee]) -> None:
        if step := self.saved.step:
            for model, half in zip(self._folder.models, halves, strict=True):
                half.load(checkpoint_folder.iteration_in(model, step))
            say(f"resuming from {self._folder.root}, after step {step:,}")

    def save(
        self, halves: Sequence[Trainee], at: Position, *, keep: bool = False, stalled: bool = False
    ) -> None:
        """Unless told to `keep` it, the next checkpoint takes this one's place.

        One that is saved while the run is `stalled` does not replace the last that was not.
        """
        if at == self.saved:
            return
        folder = self._folder
        folder.begin_save(at.step, keep=keep)
        with naming_failures(folder.root, folder.models[0]):
            for model, half in zip(folder.models, halves, strict=True):
                iteration = checkpoint_folder.iteration_in(model, at.step)
                if is_first_rank():
                    shutil.rmtree(iteration, ignore_errors=True)  # a killed save of version 1
                    iteration.mkdir()
                    half.start.source.keep_files(model)
                    record_adapters(half.start.adapters, model)
                    save_sidecar(half.start.sidecar, model)
                    half.start.source.keep_weights()  # a resumed run reads them again
                dist.barrier()
                half.save(iteration, at.step)
            dist.barrier()
            last_good = self.last_good if stalled else at.step
            folder.write(**asdict(at), last_good=last_good, origin=self._origin)
            folder.end_save()
        dist.barrier()  # a rank that went on to fail would end the first one in mid-write
        self.saved = at

    @property
    def last_good(self) -> int:
        return self._folder.record.get("last_good", self.saved.step)

    @property
    def best(self) -> dict[str, Any]:
        """The `step` with the highest held-out `frozen_fve` so far. Step 0 has no checkpoint."""
        return self._folder.record.get("best", {})

    def note_score(self, step: int, frozen_fve: float) -> None:
        """Keep the checkpoint of `step`, the latest, for as long as no other scores higher."""
        if frozen_fve > self.best.get("frozen_fve", -math.inf):
            self._folder.record["best"] = {"step": step, "frozen_fve": frozen_fve}
            if step:
                self._folder.write()
                self._folder.tidy()

    def where(self, step: int) -> str:
        """Say in words where the halves of `step` are."""
        paths = (checkpoint_folder.iteration_in(model, step) for model in self._folder.models)
        return " and ".join(map(str, paths)) if step else "the pair that the run started from"


def _origin(job: RlJob) -> dict[str, str]:
    """Return what a resumed run must share with its start, by their names in a message."""
    injection, adapters = job.verbalizer.sidecar, job.verbalizer.adapters
    continued = ", continued" * job.settings.continue_adapters
    return {
        "verbalizer": job.verbalizer.source.weights_checksum,
        "reconstructor": job.reconstructor.source.weights_checksum,
        **job.train.identity,
        "injection": f"{injection.mode} {injection.inject_layer} {injection.injection_scale}",
        "LoRA setting": f"{adapters.lora}{continued}" if adapters else "all weights",
        "seed": str(job.settings.seed),
        "--use-distributed-optimizer": str(job.verbalizer.optimization.use_distributed_optimizer),
    }
