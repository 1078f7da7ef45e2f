"""What a corpus's name means: a file, a folder of shards, or a dataset, on disk or on the Hub."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nla_megatron.data.hub import split_revision
from nla_megatron.data.paths import COMPRESSIONS, PARQUET_SUFFIXES, in_order, suffix_of
from nla_megatron.errors import InputError

_USUAL = (*PARQUET_SUFFIXES, ".jsonl", ".ndjson", ".txt", ".md")
_OTHERS = (".json", ".csv", ".tsv")
"""Beside shards of a usual kind, these are metadata."""

_ABOUT = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|contributing|dataset_(infos?|dict)|state)(\.|$)"
)
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Files:
    read: list[Path]
    left: list[Path] = field(default_factory=list)

    def __str__(self) -> str:
        return _some(self.read) + (f", and leaving {_some(self.left)}" if self.left else "")


@dataclass(frozen=True)
class Dataset:
    """One split of what the `datasets` package can open, which is streamed."""

    name: str
    config: str | None
    split: str

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self._opening() as datasets:
            if (saved := self._saved()) is not None:
                yield from datasets.load_from_disk(str(saved))
            else:
                yield from self._builder(datasets).as_streaming_dataset(self.split)

    def __str__(self) -> str:
        if (saved := self._saved()) is not None:
            return f"the dataset saved in {saved}"
        with self._opening() as datasets:
            builder = self._builder(datasets)
            splits = {str(name): files for name, files in builder.config.data_files.items()}
            read = [Path(file) for file in splits.pop(self.split, ())]
            if not read:
                raise ValueError(f"its splits are {', '.join(splits)}. Name one with --split.")
        left = [Path(file) for files in splits.values() for file in files]
        return f"the split {self.split} of {self.name} ({builder.config.name}): {Files(read, left)}"

    def _saved(self) -> Path | None:
        """Return the folder that `save_to_disk` wrote, if this is one."""
        folders = (Path(self.name), Path(self.name, self.split))
        return next((folder for folder in folders if (folder / "state.json").is_file()), None)

    def _builder(self, datasets: Any) -> Any:
        name, revision = split_revision(self.name)
        return datasets.load_dataset_builder(name, self.config, revision=revision)

    @contextlib.contextmanager
    def _opening(self) -> Iterator[Any]:
        import datasets  # takes a second or two

        datasets.disable_progress_bars()
        try:
            yield datasets
        except Exception as error:  # each format, and the Hub, has its own types
            what = (
                "cannot read it"
                if Path(self.name).exists()
                else "no such file or folder. Nor is it"
            )
            cause = " ".join(str(error).split())[:500] or type(error).__name__
            raise InputError(f"{self.name}: {what} as a dataset: {cause}") from None


def find_corpus(path: Path, config: str | None = None, split: str | None = None) -> Files | Dataset:
    """With a `config` or a `split`, a folder is taken for a dataset's, whatever it holds."""
    dataset = Dataset(str(path), config, split or "train")
    if path.is_file():
        if config or split:
            raise InputError(f"{path} is one file. Drop --dataset-config and --split.")
        return Files([path])
    if not path.is_dir():
        is_a_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", split_revision(str(path))[0])
        if not is_a_name or suffix_of(path) in (*_USUAL, *_OTHERS) or path.suffix in COMPRESSIONS:
            raise InputError(f"{path}: no such file or folder.")
        return dataset

    entries = sorted(file for file in path.iterdir() if not file.name.startswith((".", "_")))
    files = [file for file in entries if not file.is_dir()]
    data = [file for file in files if not _ABOUT.match(file.name.lower())]
    kinds = {suffix_of(file) for file in data}
    kinds = kinds & set(_USUAL) or kinds & set(_OTHERS)
    if (
        config
        or split
        or (not kinds and (len(files) < len(entries) or (path / "state.json").exists()))
    ):
        return dataset
    # Among plain texts of its own kind, a README is one more.
    shards = [f for f in (files if kinds & {".txt", ".md"} else data) if suffix_of(f) in kinds]
    if not shards:
        raise InputError(
            f"{path} holds no data file ({', '.join(_USUAL + _OTHERS)}). Name the file."
        )
    return Files(in_order(path, shards), sorted(set(entries) - set(shards)))


def _some(files: list[Path]) -> str:
    names, more = [file.name for file in files[:_NAMES_SHOWN]], len(files) - _NAMES_SHOWN
    return ", ".join(names) + (f" and {more:,} more" if more > 0 else "")
