"""One call's checked arguments: which rows to draw from, and with which parameters."""

from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

Parameter = float | Tensor

SPARE_BITS = {torch.float32: 0, torch.bfloat16: 16, torch.float16: 13}
"""The dtypes that scores may have, and how many low bits of their fp32 form are always 0."""

_INDEX_DTYPES = (torch.int32, torch.int64)


class Batch(NamedTuple):
    """Draw `i` reads row `rows[i]` of `scores` and entry `requests[i]` of each parameter.

    Either map is the identity when it is `None`. Every tensor is on the device of `scores`, and
    the vectors are contiguous.
    """

    scores: Tensor
    from_probs: bool
    size: int
    vocab_size: int
    temperature: Parameter
    top_k: int | Tensor
    top_p: Parameter
    rows: Tensor | None = None
    requests: Tensor | None = None
    seeds: Tensor | None = None
    positions: Tensor | None = None

    @property
    def settings(self) -> tuple[object, ...]:
        """The fields that may be vectors."""
        return self[4:]

    @property
    def request_count(self) -> int:
        """The length of the shortest vector that `requests` indexes."""
        settings = (self.temperature, self.top_k, self.top_p, self.seeds, self.positions)
        return min((value.shape[0] for value in settings if isinstance(value, Tensor)), default=1)


def check_scores(name: str, scores: Tensor) -> None:
    if not isinstance(scores, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(scores).__name__}")
    if scores.ndim != 2 or scores.shape[1] == 0:
        raise ValueError(f"{name} must be [batch, vocabulary >= 1], got {list(scores.shape)}")
    if scores.dtype not in SPARE_BITS:
        raise ValueError(f"{name} must be float32, bfloat16 or float16, got {scores.dtype}")


def checked_vocab_size(vocab_size: int | None, width: int) -> int:
    if vocab_size is None:
        return width
    if not isinstance(vocab_size, Integral) or not 0 < vocab_size <= width:
        raise ValueError(f"vocab_size must be an integer from 1 to {width}, got {vocab_size!r}")
    return int(vocab_size)


def real(name: str, value: Parameter, length: int | None, device: torch.device) -> Parameter:
    """Return a float, or a vector of `length` of them (any length for `None`) on `device`."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        value = _vector(name, value, length, device)
        return value if value.dtype is torch.float32 else value.float()
    if not isinstance(value, Real):
        raise ValueError(f"{name} must be a number or a tensor, got {type(value).__name__}")
    return float(value)


def whole(name: str, value: int | Tensor, length: int | None, device: torch.device) -> int | Tensor:
    """As `real`, for integers."""
    if type(value) is int:
        return value
    if isinstance(value, Tensor):
        return indices(name, value, length, device)
    if not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer or a tensor, got {value!r}")
    return int(value)


def indices(name: str, value: Tensor, length: int | None, device: torch.device) -> Tensor:
    if value.dtype not in _INDEX_DTYPES:
        raise ValueError(f"{name} must be int32 or int64, got {value.dtype}")
    return _vector(name, value, length, device)


def _vector(name: str, value: Tensor, length: int | None, device: torch.device) -> Tensor:
    if value.shape == (length,) and value.device == device:
        return value.contiguous()
    if value.ndim == 0 and length is not None:
        value = value.expand(length)
    if value.ndim != 1 or length not in (None, value.shape[0]):
        wanted = "a vector" if length is None else f"[{length}], one entry a row"
        raise ValueError(f"{name} must be {wanted}, got {list(value.shape)}")
    if value.device != device:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError(f"{name} must be on {device} to be captured in a CUDA graph")
        # A pinned source would be read later, by when its owner may have overwritten it.
        value = value.clone().to(device, non_blocking=device.type == "cuda")
    return value.contiguous()
