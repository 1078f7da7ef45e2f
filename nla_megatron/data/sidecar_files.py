"""Finding, reading and writing the YAML file of a sidecar."""

from collections.abc import Hashable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import yaml

from nla_megatron.data.atomic import atomic_file
from nla_megatron.data.checkpoint_folder import holds_checkpoint, root_of, tracked
from nla_megatron.data.paths import split_slice
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_schema import from_document, to_document
from nla_megatron.data.textfiles import read_lines
from nla_megatron.errors import InputError

NAME = "nla_meta.yaml"


def sidecar_path(path: str | Path) -> Path:
    """Return where the sidecar of a data file or a folder belongs. A YAML file is its own."""
    path, _ = split_slice(path)
    if path.is_dir() or not (path.suffix or path.exists()):
        return path / NAME
    if path.suffix.lower() in (".yaml", ".yml"):
        return path
    return path.with_name(f"{path.name}.{NAME}")


def load_sidecar(path: str | Path) -> Sidecar:
    """Read the sidecar of a data file, a folder of shards or a checkpoint, or the YAML itself.

    Raises:
        InputError: There is none, or it is malformed or contradicts itself.
    """
    if (sidecar := find_sidecar(path)) is None:
        raise InputError(
            f"{path} has no sidecar: {sidecar_path(path)} does not exist. Copy it from where "
            "the data or checkpoint came from, or name one with --nla-sidecar."
        )
    return sidecar


def find_sidecar(path: str | Path) -> Sidecar | None:
    """Like `load_sidecar`, but return None when there is no such file."""
    nearest = tracked(Path(path)) if holds_checkpoint(path) else path
    return own_sidecar(nearest) or own_sidecar(root_of(Path(path)))


def own_sidecar(path: str | Path) -> Sidecar | None:
    """Like `find_sidecar`, but a checkpoint and its iterations do not stand in for each other."""
    if (file := sidecar_path(path)).is_file():
        return _read(file)
    if file.name != NAME or not (folder := file.parent).is_dir():
        return None
    if (beside := Path(f"{folder.resolve()}.{NAME}")).is_file():
        return _read(beside)
    # Data that is kept in a checkpoint's folder says nothing about the checkpoint.
    if holds_checkpoint(folder) or (folder / "config.json").exists():
        return None
    return _of_shards(sorted(folder.glob(f"[!._]*.{NAME}")))


def save_sidecar(sidecar: Sidecar, path: str | Path) -> None:
    """Write the sidecar of a data file or a checkpoint folder, atomically."""
    file = sidecar_path(path)
    if sidecar.kind == "model" and file != Path(path) and not Path(path).exists():
        file = Path(path) / NAME  # a new folder, even with a dot in its name
    kind = sidecar.kind or ("model" if file.name == NAME else "dataset")
    document = to_document(sidecar, kind, Path(path).stem)
    with atomic_file(file) as scratch:
        # Escaped to ASCII, because other tools read it in the locale's encoding.
        scratch.write_text(yaml.safe_dump(document, sort_keys=False), encoding="ascii")


def _of_shards(files: list[Path]) -> Sidecar | None:
    shards = [replace(_read(file), row_count=None) for file in files]
    for file, shard in zip(files, shards, strict=True):
        for name in (f.name for f in fields(shard) if f.compare and f.name != "fve_baseline"):
            if (value := getattr(shard, name)) != (first := getattr(shards[0], name)):
                raise InputError(
                    f"{name} is {first!r} in {files[0]} but {value!r} in {file.name}, so they are "
                    "not shards of one data set. Name one file."
                )
    return shards[0] if shards else None


def _read(file: Path) -> Sidecar:
    text = "".join(read_lines(file))
    try:
        document = yaml.load(text, _Loader)
        if not isinstance(document, dict):
            raise InputError("a sidecar holds `key: value` lines, and this has none.")
        return Sidecar(**from_document(document))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{file}{line}: not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{file}: {error}") from None


class _Loader(yaml.SafeLoader):
    """The safe loader, except that the second of two equal keys does not silently win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen: dict[str, Any] = {}
        for key, value in node.value:
            if seen.setdefault(str(key.value), value.value) != value.value:
                line = key.start_mark.line + 1
                raise InputError(f"line {line} repeats the key {key.value!r}. Keep one.")
        return super().construct_mapping(node, deep)
