"""Probes, steering vectors and an SAE's decoder rows, made into vectors that can be explained."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nla_megatron.console import say
from nla_megatron.data.paths import split_slice, suffix_of
from nla_megatron.data.row_readers import TENSOR_LOADERS, VECTOR
from nla_megatron.data.vectors import as_rows
from nla_megatron.errors import InputError
from nla_megatron.results.vectors import FileVectors

HOW_TO_READ = (
    "a direction is not shaped like the activations that a verbalizer learns on. Trust what "
    "differs between its two signs, and what it changes when it is added with --around."
)
WHAT_SCORES_MEAN = (
    "Scores say little here: a sound reading of a bare direction can have a low cosine, and "
    "that of a sum is mostly its activation's."
)

type Named = list[tuple[str, np.ndarray]]


def read_directions(path: str, width: int, names: Sequence[str] | None) -> Named:
    """A file of named tensors gives its keys. Any other gives its column `name`, or its rows."""
    file, rows = split_slice(path)
    load = TENSOR_LOADERS.get(suffix_of(file)) if file.is_file() else None
    if load and isinstance(tensors := load(file), Mapping):
        named = _from_tensors(file, tensors, width, names)[rows]
    else:
        data = FileVectors(path).data
        given = [data.value("name", row) for row in range(len(data))]
        named = [
            (f"{file.stem}[{data.rows[row]}]" if name is None else str(name), data.vectors(row)[0])
            for row, name in enumerate(given)
        ]
        for name in sorted(set(names or ()) - dict(named).keys()):
            raise InputError(f"{path} has no {name!r}. Its first direction is {named[0][0]!r}.")
        named = [pair for pair in named if not names or pair[0] in names]
    if not named:
        raise InputError(f"{path} holds no direction that is {width} wide, as the model is.")
    for name, vector in named:
        try:
            if not as_rows(vector, width).any():
                raise InputError("it is zero, so it points nowhere.")
        except InputError as error:
            raise InputError(f"{path}, {name}: {error}") from None
    return named


def _from_tensors(file: Path, tensors: Mapping, width: int, names: Sequence[str] | None) -> Named:
    named: Named = []
    for name in names or tensors:
        found = None if name in tensors else re.fullmatch(r"(.*)\[(\d+)\]", name)
        if (key := found[1] if found else name) not in tensors:
            raise InputError(f"{file} has no {key!r}. It has {', '.join(map(str, tensors)):.200}.")
        tensor = tensors[key]
        shape = list(tensor.shape) if isinstance(tensor, Tensor) else []
        if names and len(shape) == 2 and shape[0] == width != shape[1]:
            tensor = tensor.T  # a decoder that is a linear layer has its features in columns
        elif len(shape) not in (1, 2) or shape[-1] != width:
            cause = f"{key} in {file} is not a tensor [{width}] or [rows, {width}]"
            if names:
                raise InputError(f"{cause}.")
            say(f"{cause}, so it is left out.")
            continue
        rows = torch.atleast_2d(tensor)
        if found and int(found[2]) >= len(rows):
            raise InputError(f"{name}: {key} has {len(rows):,} rows, which count from 0.")
        for row in [int(found[2])] if found else range(len(rows)):
            own = f"{key}[{row}]" if len(rows) > 1 else str(key)
            named.append((own, rows[row].float().numpy(force=True)))
    return named


class Directions:
    """Each direction in both signs: alone, and added to each of some typical activations.

    Those activations come first, as they are, to show what a direction changes.
    """

    def __init__(
        self, name: str, named: Named, around: FileVectors | None, count: int, strength: float
    ) -> None:
        self.name, self.width, self._named, self._strength = name, len(named[0][1]), named, strength
        self.layer, self.base_model = (around.layer, around.base_model) if around else (None, None)
        origin = {"data": name, "model": self.base_model, "layer": self.layer}
        more = {"around": around.name, "strength": strength} if around else {}
        self.history: dict[str, Any] = {"vectors": origin | more}
        self._typical = _typical_rows(around, count) if around else {}
        norms = [np.linalg.norm(vector) for vector in self._typical.values()]
        self._norm = np.median(norms) if norms else None
        self._rows: list[tuple[int | None, int, int | None]] = [(None, 0, r) for r in self._typical]
        self._rows += [
            (direction, sign, row)
            for direction in range(len(named))
            for row in (None, *self._typical)
            for sign in (1, -1)
        ]
        self.outliers = np.zeros(len(self._rows), bool)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rows: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.stack([self._vector(*self._rows[row]) for row in rows]))

    def checksum(self) -> str:
        checksum = hashlib.sha256()
        for row in self._rows:
            checksum.update(self._vector(*row).tobytes())
        return checksum.hexdigest()

    def origin(self, row: int) -> dict[str, Any]:
        direction, sign, added_to = self._rows[row]
        name = None if direction is None else self._named[direction][0]
        return {"row": row, "name": name, "sign": sign, "added_to": added_to}

    def stored(self, row: int) -> dict[str, Any]:
        return {VECTOR: self._vector(*self._rows[row])}

    def _vector(self, direction: int | None, sign: int, added_to: int | None) -> np.ndarray:
        activation = None if added_to is None else self._typical[added_to]
        if direction is None:
            assert activation is not None
            return activation
        vector = sign * self._named[direction][1]
        unit = vector / np.linalg.norm(vector)
        if activation is None:  # a verbalizer that takes raw vectors expects the usual norm
            return vector if self._norm is None else unit * self._norm
        return activation + self._strength * np.linalg.norm(activation) * unit


def _typical_rows(data: FileVectors, count: int) -> dict[int, np.ndarray]:
    """Return vectors by their rows in the file: evenly spread, and none of them an outlier."""
    usual = np.flatnonzero(~data.outliers)
    if not (count := min(count, len(usual))):
        raise InputError(f"every vector of {data.name} is a first token's, or of unusual norm.")
    rows = usual[np.arange(count) * len(usual) // count].tolist()
    return {data.data.rows[row]: data.data.vectors(row)[0] for row in rows}
