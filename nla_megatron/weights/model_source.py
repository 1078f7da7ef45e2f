"""What `MODEL` names: a Hugging Face model or folder, a Megatron checkpoint, or an adapter."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nla_megatron.console import say
from nla_megatron.data.checkpoint_folder import TRACKER, hugging_face_files, keep, latest, root_of
from nla_megatron.data.hub import download, is_local, split_revision
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.prompts.tokenizing import Tokenizer, load_tokenizer
from nla_megatron.weights import easy_nla, megatron_checkpoints, peft_folder
from nla_megatron.weights.adapter import Adapter, StoredAdapter
from nla_megatron.weights.hugging_face_folder import (
    VALUE_HEAD_FILE,
    has_tokenizer,
    has_weights,
    read_config,
)
from nla_megatron.weights.lora_checkpoint import LoraCheckpoint, LoraRecord
from nla_megatron.weights.published import completed_sidecar, published
from nla_megatron.weights.shared_base import SharedBase

IN_FP8 = "-fp8"
"""Ends the checksum of a quantized model, so that its results are never taken for exact ones."""

_WEIGHTS = (".safetensors", ".distcp")
_FOR_EACH = " To give each adapter its own, repeat the flag as --nla-adapter-base ADAPTER=MODEL."

type AdapterBase = str | Path | Sequence[str] | None
"""`MODEL` for any adapter, or `ADAPTER=MODEL` for one. A command may have several."""
type Bases = dict[str | None, str]


@dataclass(frozen=True)
class ModelSource:
    name: str
    architecture: Architecture
    sidecar: Sidecar | None
    hf_folder: Path | None
    """Holds `config.json` and the tokenizer, and the weights too unless something below does."""
    checkpoint: Path | None = None
    """The folder of one iteration of a Megatron checkpoint, with all of the weights."""
    base: "ModelSource | None" = None
    adapter: Adapter | None = None
    """The weights are then `base`'s, with this merged into them."""
    shared: SharedBase | None = None
    """Set by `share_bases`. The model then loads as a view of these tensors of its `root`."""
    fp8: bool = False
    """Its blocks' linear layers are quantized as they load."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_name)

    @functools.cached_property
    def checksum(self) -> str:
        """Tells models apart by samples of their files, so that a moved one is still the same."""
        return self._checksum(*_WEIGHTS, ".json", ".model") + IN_FP8 * self.fp8

    @functools.cached_property
    def weights_checksum(self) -> str:
        """The same, for what an adapter needs of its base."""
        return self._checksum(*_WEIGHTS)

    @property
    def root(self) -> "ModelSource":
        """The model under all adapters."""
        return self.base.root if self.base else self

    @property
    def layer(self) -> int | None:
        """The subject's block that this half is for."""
        sidecar = self.sidecar or Sidecar()
        ends_there = self.architecture.has_value_head and not sidecar.layers
        return self.architecture.blocks - 1 if ends_there else sidecar.extract_layer

    def at_layer(self, layer: int | None) -> "ModelSource":
        """Return a half of a pair for several layers as one for `layer`, and any other as it is."""
        if not (self.sidecar and self.sidecar.layers):
            return self
        return replace(self, sidecar=self.sidecar.at(layer))

    @property
    def adapters(self) -> list[Adapter]:
        """All that lie on `root`, from the lowest up."""
        return [*self.base.adapters, self.adapter] if self.base and self.adapter else []

    @property
    def untied_by_adapter(self) -> bool:
        """Whether the LM head is a tensor of its own, though the config says that it is tied."""
        name = "untie_embeddings_and_output_weights"
        is_untied = self.architecture.flags[name] and not self.architecture.has_value_head
        return is_untied and not self.root.architecture.flags[name]

    @property
    def lasting_name(self) -> str:
        """A name to record, which still holds in another working folder."""
        return _lasting(self.name)

    @property
    def name_as_base(self) -> str:
        """The same for an adapter to record: a run's latest iteration may yet be another."""
        folder = self.adapter.folder if self.adapter else self.checkpoint
        return str(folder.resolve()) if folder and latest(folder) else self.lasting_name

    def keep_weights(self) -> None:
        """If they are a checkpoint of a run that goes on, make sure that it never deletes them."""
        keep(Path(self.name_as_base))

    @property
    def tokenizer_name(self) -> str:
        for folder in (self.adapter.folder if self.adapter else None, self.hf_folder):
            if folder and has_tokenizer(folder):
                return str(folder)
        if self.base:
            return self.base.tokenizer_name
        if self.checkpoint and (name := megatron_checkpoints.tokenizer_name(self.checkpoint)):
            return name
        if self.sidecar and self.sidecar.base_model:
            return self.sidecar.base_model
        raise InputError(f"{self.name} has no tokenizer. Copy its base model's files into it.")

    def keep_files(self, root: Path) -> None:
        """Give the checkpoint at `root` this model's config and tokenizer."""
        if self.hf_folder:
            is_own = self.adapter and has_tokenizer(self.adapter.folder)
            own = self.tokenizer if is_own else None
            megatron_checkpoints.keep_hugging_face_files(
                self.hf_folder, root, own, self.untied_by_adapter
            )

    def _checksum(self, *suffixes: str) -> str:
        checksum, window = hashlib.sha256(), 1 << 16
        folders = [folder for folder in (self.checkpoint, self.hf_folder) if folder]
        if self.base and self.adapter:
            checksum.update(self.base._checksum(*suffixes).encode())
            folders = [self.adapter.folder]
        for file in (file for folder in folders for file in sorted(folder.iterdir())):
            if file.suffix in suffixes:
                size = file.stat().st_size
                with file.open("rb") as stream:
                    for start in range(0, size, max(size // 16, window)):
                        stream.seek(start)
                        checksum.update(stream.read(window))
        return checksum.hexdigest()[:12]


def open_model(
    name: str | Path | ModelSource, adapter_base: AdapterBase = None, *, fp8: bool = False
) -> ModelSource:
    """Find or download a model and read its shape. Of its weights, only an adapter's are read."""
    if fp8:
        return replace(open_model(name, adapter_base), fp8=True, shared=None)
    if isinstance(name, ModelSource):
        return name
    bases = _bases_by_adapter(adapter_base)
    try:
        source = _open(str(name), bases, ())
    except PermissionError as error:
        raise InputError(f"cannot read {error.filename or name}: {error.strerror}.") from None
    if None in bases and source.adapter is None:
        say(f"{name} is not an adapter, so the adapter's base is ignored for it.")
    return source


def open_subject(name: str | Path, adapter_base: AdapterBase) -> ModelSource:
    """Beside a pair, a base that is given for any adapter is the pair's, and not the subject's."""
    named = _bases_by_adapter(adapter_base).items()
    return open_model(name, [f"{adapter}={base}" for adapter, base in named if adapter])


def named_bases(name: str, adapter_base: AdapterBase) -> list[str]:
    """Return each base as ADAPTER=MODEL. One that was given for any adapter is for `name`."""
    return [
        f"{adapter or name}={base}" for adapter, base in _bases_by_adapter(adapter_base).items()
    ]


def _bases_by_adapter(adapter_base: AdapterBase) -> Bases:
    bases: Bases = {}
    for value in [adapter_base] if isinstance(adapter_base, str | Path) else adapter_base or ():
        adapter, _, base = (
            ("", "", str(value)) if Path(value).exists() else str(value).rpartition("=")
        )
        if adapter and is_local(adapter) and not Path(adapter).is_dir():
            raise InputError(f"--nla-adapter-base {value}: the folder {adapter} does not exist.")
        if bases.setdefault(_lasting(adapter) if adapter else None, base) != base:
            raise InputError(f"--nla-adapter-base names two bases for one adapter.{_FOR_EACH}")
    return bases


def _lasting(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _open(name: str, bases: Bases, above: tuple[Path, ...]) -> ModelSource:
    """`above` are the adapters that this model is the base of."""
    folder = Path(name) if Path(name).is_dir() else download(name)
    if (stored := _stored_adapter(name, folder)) is None:
        return _open_whole(name, folder)
    if folder.resolve() in above:
        raise InputError(f"{name} is its own base.")
    is_base_named = None in bases or _lasting(name) in bases
    if not is_base_named and has_weights(folder):  # as in transformers
        base = _open_whole(name, folder)
    else:
        base = _open_base(name, stored, bases, (*above, folder.resolve()))
    if stored.base_checksum not in (None, base.weights_checksum):
        raise InputError(
            f"{name} was trained on {stored.base}, and {base.name} has other weight files than "
            "that had. Name the same model, in the same format, with --nla-adapter-base."
            + _FOR_EACH
            * (None in bases)
        )
    architecture = base.architecture
    if stored.last_block is not None:
        architecture = architecture.up_to(stored.last_block)
    elif stored.sidecar and stored.sidecar.role == "ar" and not architecture.has_value_head:
        raise InputError(f"{name} is a reconstructor by its sidecar, but lacks {VALUE_HEAD_FILE}.")
    adapter = stored.read(architecture)
    adapter.check(architecture, base.name)
    if adapter.changes_nothing:
        say(f"{name} is the same model as its base: its lora_alpha is 0, or it was never trained.")
    if (fitted := adapter.fitted(architecture)) != architecture and base.root.checkpoint:
        raise InputError(f"{name} unties the LM head, so its base must be a Hugging Face folder.")
    files = hugging_face_files(adapter.folder) or base.hf_folder
    is_reconstructor = architecture.has_value_head
    sidecar = completed_sidecar(name, folder, stored.sidecar, is_reconstructor=is_reconstructor)
    sidecar = sidecar or base.sidecar
    return ModelSource(name, fitted, sidecar, files, base=base, adapter=adapter)


def _stored_adapter(name: str, folder: Path) -> StoredAdapter | None:
    if (iteration := latest(folder)) and (record := LoraRecord.load(root_of(iteration))):
        return LoraCheckpoint(iteration, record)
    if (folder / easy_nla.TENSORS_FILE).is_file():
        return easy_nla.EasyNlaReconstructor(folder)
    files = peft_folder.CONFIG_FILE, peft_folder.TENSORS_FILE
    if any((folder / file).is_file() for file in files):
        return peft_folder.PeftFolder(folder, published(name).base)
    return None


def _open_base(
    name: str, stored: StoredAdapter, bases: Bases, above: tuple[Path, ...]
) -> ModelSource:
    given = bases.get(_lasting(name), bases.get(None))
    name_it = f" Name it with --nla-adapter-base {name}=MODEL."
    if given is None and not stored.base:
        raise InputError(f"{name} is an adapter that names no base.{name_it}")
    named: Bases = {adapter: base for adapter, base in bases.items() if adapter}
    if given is None and (moved := _moved_base(stored, named, above)):
        return moved
    try:
        base = _open(given or stored.base or "", named, above)
    except InputError as error:
        advice = "" if given or "--nla-adapter-base" in str(error) else name_it
        raise InputError(f"the base of the adapter {name}: {error}{advice}") from None
    if given and stored.base and not stored.base_checksum and _differ(given, stored.base):
        say(
            f"{name} was trained on {stored.base}, and is put on {given}. If that is another "
            "model, such as the subject in place of a supervised verbalizer, answers will be wrong."
        )
    if given and stored.base and stored.base_checksum not in (None, base.weights_checksum):
        with contextlib.suppress(InputError):  # what was given may be the base of the base
            return middle if (middle := _open(stored.base, bases, above)).adapter else base
    return base


def _differ(one: str, other: str) -> bool:
    """Copies of a model tend to keep the last part of its name."""
    return len({Path(split_revision(name)[0]).name.lower() for name in (one, other)}) > 1


def _moved_base(stored: StoredAdapter, bases: Bases, above: tuple[Path, ...]) -> ModelSource | None:
    """Find a base that was moved along with its adapter. Only its checksum can confirm it."""
    recorded = Path(stored.base or "")
    if not (stored.base_checksum and recorded.is_absolute()) or recorded.is_dir():
        return None
    for home, start in itertools.product(above[-1].parents, range(1, len(recorded.parts))):
        with contextlib.suppress(InputError, OSError):
            if (folder := home.joinpath(*recorded.parts[start:])).is_dir():
                base = _open(str(folder), bases, above)
                if base.weights_checksum == stored.base_checksum:
                    return base
    return None


def _open_whole(name: str, folder: Path) -> ModelSource:
    checkpoint = latest(folder)
    if not (checkpoint or (folder / "config.json").is_file()):
        raise InputError(f"{name} has neither Hugging Face's config.json nor Megatron's {TRACKER}.")
    hf_folder = hugging_face_files(checkpoint) if checkpoint else folder
    has_head = (folder / VALUE_HEAD_FILE).exists()
    sidecar = completed_sidecar(name, folder, find_sidecar(folder), is_reconstructor=has_head)

    if hf_folder is None:
        assert checkpoint is not None
        architecture = megatron_checkpoints.saved_architecture(checkpoint)
    else:
        config = read_config(hf_folder).to_dict()
        try:
            architecture = Architecture.from_hugging_face(config)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if (hf_folder / VALUE_HEAD_FILE).exists():
            architecture = architecture.up_to(architecture.blocks - 1)
            sidecar = peft_folder.as_easy_nla_reads(sidecar)
            # A reconstructor's own sidecar is of a format that never uses the final norm.
            if not (checkpoint or (sidecar and (sidecar.kind, sidecar.role) == ("model", "ar"))):
                easy_nla.check_final_norm(hf_folder, architecture)
        elif sidecar and sidecar.role == "ar":
            if not checkpoint or sidecar.deepest_layer is None:
                lack = "its sidecar's extraction layer" if checkpoint else VALUE_HEAD_FILE
                raise InputError(f"{name} is a reconstructor by its sidecar, but lacks {lack}.")
            architecture = architecture.up_to(sidecar.deepest_layer)
    return ModelSource(name, architecture, sidecar, hf_folder, checkpoint)
