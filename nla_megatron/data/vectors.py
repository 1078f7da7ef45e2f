"""Vectors as users give them and as they travel. No message here ever shows their values."""

import base64
from typing import Any

import numpy as np

from nla_megatron.errors import InputError


def as_rows(vectors: Any, width: int) -> np.ndarray:
    """Return an array, a tensor or lists, `[N, d]` or `[d]`, as finite float32 `[N, d]`."""
    try:
        if isinstance(vectors, list | tuple):
            vectors = [_from_torch(vector) for vector in vectors]
        rows = _float32(_from_torch(vectors))
    except (TypeError, ValueError):
        raise InputError(f"the vectors must be rows of {width} numbers each.") from None
    rows = rows.reshape(0, width) if rows.shape == (0,) else np.atleast_2d(rows)
    if rows.ndim != 2:
        raise InputError(f"the vectors must be [count, {width}], not {list(rows.shape)}.")
    return check_rows(rows, width)


def check_rows(rows: np.ndarray, width: int, first: int = 0) -> np.ndarray:
    """Return `rows` if the model can take them. Messages count rows from `first`."""
    if rows.shape[1] != width:
        raise InputError(
            f"vector {first} has width {rows.shape[1]}, but the model's width is {width}."
        )
    with np.errstate(all="ignore"):
        sound = np.isfinite(np.einsum("nd,nd->n", rows, rows))
    if not sound.all():
        raise InputError(
            f"vector {first + sound.argmin()} is not finite: it holds a NaN or an infinity, or "
            "its norm overflows float32."
        )
    return rows


def to_base64(vector: np.ndarray) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def from_json(vectors: list[list[Any] | str], width: int) -> np.ndarray:
    """Return `[k, d]` from vectors that are each a list of numbers, or base64."""
    rows = [check_rows(_parse(vector, i)[None], width, i) for i, vector in enumerate(vectors)]
    return np.concatenate([np.empty((0, width), np.float32), *rows])


def _parse(vector: list[Any] | str, index: int) -> np.ndarray:
    if isinstance(vector, str):
        try:
            return np.frombuffer(base64.b64decode(vector, validate=True), "<f4")
        except ValueError:
            raise InputError(f"vector {index} is not base64 of little-endian float32.") from None
    if not set(map(type, vector)) <= {int, float}:
        raise InputError(f"vector {index} must be a flat list of numbers.")
    try:
        return _float32(vector)
    except OverflowError:
        raise InputError(f"vector {index} is not finite in float32.") from None


def _float32(values: Any) -> np.ndarray:
    with np.errstate(over="ignore"):  # it becomes an infinity, which `check_rows` reports
        return np.asarray(values, np.float32)


def _from_torch(values: Any) -> Any:
    return values.detach().float().cpu().numpy() if hasattr(values, "detach") else values
