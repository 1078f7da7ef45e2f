"""The vectors that are explained or scored: a file's rows, or a text's tokens."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from nla_megatron.console import say
from nla_megatron.data.activations import open_activations
from nla_megatron.data.bad_rows import check_vectors
from nla_megatron.data.disk_cache import digest
from nla_megatron.data.hub import split_revision
from nla_megatron.data.row_readers import IDS, TEXT, VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.markers import Prompt
from nla_megatron.roles.extractor import Extractor, tokens_to_read
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource

OUTLIER_RATIO = 5
"""A norm that is so many times above or below the median makes an outlier."""


def find_outliers(norms: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """Return a mask of the vectors that summary figures leave out.

    Models park their attention on a text's first token, whose vector is then huge and says little.
    """
    median = np.median(norms[~is_first]) if not is_first.all() else 0
    return is_first | (norms >= median * OUTLIER_RATIO) | (norms <= median / OUTLIER_RATIO)


class Described(Protocol):
    """Where some vectors are from."""

    @property
    def name(self) -> str: ...
    @property
    def width(self) -> int | None: ...
    @property
    def layer(self) -> int | None: ...
    @property
    def base_model(self) -> str | None: ...


class Vectors(Described, Protocol):
    """`FileVectors` documents the methods."""

    history: dict[str, Any]

    @property
    def outliers(self) -> np.ndarray: ...
    def __len__(self) -> int: ...
    def take(self, rows: Sequence[int]) -> Tensor: ...
    def checksum(self) -> str: ...
    def origin(self, row: int) -> dict[str, Any]: ...
    def stored(self, row: int) -> dict[str, Any]: ...


class FileVectors:
    """A data file with one sound vector a row."""

    def __init__(self, path: str) -> None:
        self.name, self.data = path, open_activations(path)
        check_vectors(self.data)
        for row in np.flatnonzero(self.data.counts > 1)[:1]:
            cause = f"it has {self.data.counts[row]} vectors. Give each a row of its own."
            raise self.data.error(int(row), cause)
        sidecar = self.sidecar = find_sidecar(path) or Sidecar()
        if sidecar.layers:
            raise InputError(
                f"{path} mixes the vectors of several blocks, and each has figures of its own. "
                f"Give one block's, such as those in extract's folder layer-{sidecar.layers[0]}."
            )
        self.width, self.layer = self.data.width, sidecar.extract_layer
        self.base_model = sidecar.base_model
        self.history = _history(self, data=path)
        earlier = (sidecar.provenance or {}).get("summary")
        if isinstance(earlier, dict) and "verbalizer" in earlier:  # `explain` wrote this file
            self.history["verbalizer"] = earlier["verbalizer"]

    def __len__(self) -> int:
        return len(self.data)

    def take(self, rows: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.concatenate([self.data.vectors(row) for row in rows]))

    def checksum(self) -> str:
        checksum = hashlib.sha256(repr(self.data.rows).encode())
        for row in range(len(self)):
            checksum.update(self.data.vectors(row).data)
        return checksum.hexdigest()

    def origin(self, row: int) -> dict[str, Any]:
        """Return what tells a reader which vector this is."""
        fields, names = self.data.fields(row), ("doc_id", "n_raw_tokens", TEXT)
        kept = {name: fields[name] for name in names if isinstance(fields.get(name), str | int)}
        return {"row": self.data.rows[row]} | kept | flag_of(self.outliers[row])

    def stored(self, row: int) -> dict[str, Any]:
        """Return what an output file keeps besides, so that `score` and `evaluate` can read it."""
        ids = self.data.value(IDS, row)
        return ({IDS: ids} if ids else {}) | {VECTOR: self.data.vectors(row)[0]}

    @functools.cached_property
    def outliers(self) -> np.ndarray:
        rows = range(len(self))
        norms = np.array([np.linalg.norm(self.data.vectors(row)) for row in rows])
        for row in np.flatnonzero(norms == 0)[:1]:
            say(f"warning: {self.data.error(int(row), 'its vector is zero, so it says nothing.')}")
        return find_outliers(
            norms, np.array([self.data.value("n_raw_tokens", r) == 1 for r in rows])
        )


class Origin:
    """The output of block `layer` of `model`, on whatever text."""

    def __init__(self, model: ModelSource, layer: int) -> None:
        model.architecture.up_to(layer)
        self.name, self.width, self.layer = model.name, model.architecture.width, layer
        self.base_model = model.lasting_name
        self.history = _history(self)


class TextVectors(Origin):
    """The output of block `layer` of `model` at each token of a text, once it has been `read`."""

    def __init__(self, text: Prompt, model: ModelSource, layer: int) -> None:
        super().__init__(model, layer)
        flag = "--text" if isinstance(text, str) else "--chat"
        self._model, self._tokens = model, tokens_to_read(model, text, name=flag)
        self._pieces = list(self._tokens.pieces().items())

    def __len__(self) -> int:
        return len(self._pieces)

    def read(self, layout: Layout) -> None:
        positions = [position for position, _ in self._pieces]
        with Extractor(self._model, layer=self.layer, **vars(layout)) as extractor:
            self._vectors = extractor.vectors_at([self._tokens.ids], [positions])
        self.outliers = find_outliers(self._vectors.norm(dim=1).numpy(), np.equal(positions, 0))

    def take(self, rows: Sequence[int]) -> Tensor:
        return self._vectors[list(rows)]

    def checksum(self) -> str:
        return digest(self._model.checksum, self.layer, self._tokens.ids)

    def origin(self, row: int) -> dict[str, Any]:
        position, piece = self._pieces[row]
        place = {"row": row, "n_raw_tokens": position + 1, "token": piece}
        return place | flag_of(self.outliers[row])

    def stored(self, row: int) -> dict[str, Any]:
        return {VECTOR: self._vectors[row].numpy()}


class Repeated:
    """Each of some vectors several times in a row, so that each is explained as often."""

    def __init__(self, vectors: Vectors, samples: int) -> None:
        self._vectors, self._samples = vectors, samples
        self.name, self.width, self.layer = vectors.name, vectors.width, vectors.layer
        self.base_model, self.history = vectors.base_model, vectors.history

    def __len__(self) -> int:
        return len(self._vectors) * self._samples

    def take(self, rows: Sequence[int]) -> Tensor:
        return self._vectors.take([row // self._samples for row in rows])

    def checksum(self) -> str:
        return digest(self._vectors.checksum(), self._samples)

    def origin(self, row: int) -> dict[str, Any]:
        return self._vectors.origin(row // self._samples) | {"sample": row % self._samples}

    def stored(self, row: int) -> dict[str, Any]:
        return self._vectors.stored(row // self._samples)

    @functools.cached_property
    def outliers(self) -> np.ndarray:
        return self._vectors.outliers.repeat(self._samples)


def flag_of(is_outlier: bool) -> dict[str, bool]:
    return {"outlier": True} if is_outlier else {}


def _history(vectors: Described, **more: str) -> dict[str, Any]:
    """Return where the vectors came from, for a summary."""
    return {"vectors": more | {"model": vectors.base_model, "layer": vectors.layer}}


def check_width(vectors: Described, model: ModelSource) -> None:
    if vectors.width != model.architecture.width:
        raise InputError(
            f"the vectors of {vectors.name} are {vectors.width} wide, but {model.name} is "
            f"{model.architecture.width} wide. Use vectors of the model that it was trained on."
        )


def check_fit(vectors: Described, model: ModelSource, layer: int | None) -> None:
    """`model` was trained on block `layer`. Another layer can be an experiment, so it may run."""
    check_width(vectors, model)
    if None not in (vectors.layer, layer) and vectors.layer != layer:
        say(
            f"warning: the vectors are from block {vectors.layer}, but {model.name} is for {layer}."
        )
    subject = (model.sidecar or Sidecar()).base_model
    if not are_one_model(vectors.base_model, subject):
        say(
            f"warning: the vectors are from {vectors.base_model}, but {model.name} reads {subject}."
        )


def are_one_model(first: str | None, second: str | None) -> bool:
    """Compare two recorded names. An unknown one may be any, and a moved folder keeps its name."""
    if not (first and second):
        return True
    return len({Path(split_revision(name)[0]).name.lower() for name in (first, second)}) == 1
