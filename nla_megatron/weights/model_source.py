"""What `MODEL` names: a Hugging Face model or folder, or a Megatron checkpoint."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from nla_megatron.data.checkpoint_folder import TRACKER, hugging_face_files, latest
from nla_megatron.data.hub import download
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.prompts.tokenizing import Tokenizer, load_tokenizer
from nla_megatron.weights import megatron_checkpoints
from nla_megatron.weights.hugging_face_folder import VALUE_HEAD_FILE, read_config


@dataclass(frozen=True)
class ModelSource:
    name: str
    architecture: Architecture
    sidecar: Sidecar | None
    hf_folder: Path | None
    """Holds `config.json` and the tokenizer, and the weights too unless there is a `checkpoint`."""
    checkpoint: Path | None
    """The folder of one iteration of a Megatron checkpoint."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_name)

    @functools.cached_property
    def checksum(self) -> str:
        """Tells models apart by samples of their files, so that a moved one is still the same."""
        checksum, window = hashlib.sha256(), 1 << 16
        folders = [folder for folder in (self.checkpoint, self.hf_folder) if folder]
        for file in (file for folder in folders for file in sorted(folder.iterdir())):
            if file.suffix in (".safetensors", ".distcp", ".json", ".model"):
                size = file.stat().st_size
                with file.open("rb") as stream:
                    for start in range(0, size, max(size // 16, window)):
                        stream.seek(start)
                        checksum.update(stream.read(window))
        return checksum.hexdigest()[:12]

    @property
    def lasting_name(self) -> str:
        """A name to record, which still holds in another working folder."""
        return str(Path(self.name).resolve()) if Path(self.name).is_dir() else self.name

    @property
    def tokenizer_name(self) -> str:
        folder = self.hf_folder
        if folder and any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*")):
            return str(folder)
        if self.checkpoint and (name := megatron_checkpoints.tokenizer_name(self.checkpoint)):
            return name
        if self.sidecar and self.sidecar.base_model:
            return self.sidecar.base_model
        raise InputError(f"{self.name} has no tokenizer. Copy its base model's files into it.")


def open_model(
    name: str | Path | ModelSource, adapter_base: str | Path | None = None
) -> ModelSource:
    """Find or download a model and read its shape. No weights are loaded."""
    if isinstance(name, ModelSource):
        return name
    folder = Path(name) if Path(name).is_dir() else download(str(name))
    checkpoint = latest(folder)
    if not (checkpoint or (folder / "config.json").is_file()):
        raise InputError(f"{name} has neither Hugging Face's config.json nor Megatron's {TRACKER}.")
    hf_folder = hugging_face_files(checkpoint) if checkpoint else folder
    sidecar = find_sidecar(folder)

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
        elif sidecar and sidecar.role == "ar":
            if not checkpoint or sidecar.extract_layer is None:
                lack = "its sidecar's extraction layer" if checkpoint else VALUE_HEAD_FILE
                raise InputError(f"{name} is a reconstructor by its sidecar, but lacks {lack}.")
            architecture = architecture.up_to(sidecar.extract_layer)
    return ModelSource(str(name), architecture, sidecar, hf_folder, checkpoint)
