"""How near each row's reconstructions come to its vector, as columns of the table of rows."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.evaluation.held_out import POOL, HeldOut
from nla_megatron.evaluation.reconstructing import READINGS, Reconstructing, is_edit
from nla_megatron.roles.metrics import Variance, at_norm

type Columns = dict[str, np.ndarray]


class Closeness:
    """On rank 0, once the reconstructor has read every row."""

    def __init__(self, held_out: HeldOut, reconstructing: Reconstructing) -> None:
        self._held_out, self._parts = held_out, reconstructing.parts
        self._norm = reconstructing.reader.norm
        self._targets, self._direction = held_out.moments(self._norm), held_out.moments(1).mean
        self._predictions = Variance()
        for vectors in held_out.usual_of(lambda rows: self._parts[rows]["vectors"][:, 0]):
            self._predictions.add(at_norm(vectors, self._norm))
        errors = (row for rows in held_out.slices for row in self._parts[rows]["errors"])
        self._prefixes = list(dict.fromkeys(prefix for row in errors for prefix in row))
        parts = np.concatenate([np.full(len(rows), rows.start) for rows in held_out.slices])
        self._pools = {
            "retrieval": _Pools(held_out, parts),
            "retrieval_in_document": _Pools(held_out, held_out.documents),
        }

    def columns(self, rows: range) -> Columns:
        part, true = self._parts[rows], self._held_out.vectors.take(rows)
        columns = self._chance(part["vectors"][:, 0], true)
        for prefix in self._prefixes:
            # An edit that does not apply, such as a cut past its end, leaves an explanation as is.
            values = [r.get(prefix, r[""] if is_edit(prefix) else np.nan) for r in part["errors"]]
            columns[f"{prefix}mse"] = np.array(values)
        directions, true = at_norm(part["vectors"], 1), at_norm(true, 1)[:, None]
        centred = F.cosine_similarity(directions - self._direction, true - self._direction, dim=-1)
        measures = {
            "cosine": (directions * true).sum(-1).numpy(),
            "centred_cosine": centred.numpy(),
        }
        for name, pools in self._pools.items():
            measures[name], columns[f"chance_{name}"] = pools.retrieve(rows, directions.numpy())
        for name, found in measures.items():
            columns |= {f"{p}{name}": found[:, at] for at, p in enumerate(READINGS)}
        return columns

    def _chance(self, predictions: Tensor, true: Tensor) -> Columns:
        predictions, true = at_norm(predictions, self._norm), at_norm(true, self._norm)
        return {
            "spread": _errors(true, self._targets.mean),
            "shuffled_mse": shuffled_errors(predictions, true, self._predictions, self._targets),
        }


def shuffled_errors(
    predictions: Tensor, true: Tensor, all_predictions: Variance, all_true: Variance
) -> np.ndarray:
    """Return some rows' shares of the error that an explanation has with another row's vector.

    The error over all pairs follows from the means. A row is in those pairs both as an explanation
    and as a vector, and an interval must count both.
    """
    predicted, actual, count = all_predictions.mean, all_true.mean, all_true.rows
    all_pairs = _errors(predictions, actual) + _errors(true, predicted) - _errors(predicted, actual)
    return (count * all_pairs - _errors(predictions, true)) / (count - 1)


def _errors(first: Tensor, second: Tensor) -> np.ndarray:
    return (first - second).square().mean(-1).numpy()


class _Pools:
    """The rows among which each row's vector is looked for: those of its group, 1,000 at a time."""

    def __init__(self, held_out: HeldOut, groups: np.ndarray) -> None:
        self._vectors, self._pool_of = held_out.vectors, np.full(len(held_out), -1)
        rows = np.flatnonzero(held_out.usual)
        rows = rows[np.argsort(groups[rows], kind="stable")]
        self._members = [
            pool
            for group in np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1)
            for pool in np.array_split(group, -(-len(group) // POOL))
            if len(pool) > 1
        ]
        for number, pool in enumerate(self._members):
            self._pool_of[pool] = number

    def retrieve(self, rows: range, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return if each of `directions` `[n, R, d]` finds its vector, and the chance of it."""
        found, chance = np.full(directions.shape[:2], np.nan), np.full(len(rows), np.nan)
        pool_of = self._pool_of[rows]
        for number in np.unique(pool_of[pool_of >= 0]):
            pool, places = self._members[number], np.flatnonzero(pool_of == number)
            vectors = at_norm(self._vectors.take(pool.tolist()), 1).numpy()
            cosines = np.tensordot(directions[places], vectors.T, 1)
            own = cosines[np.arange(len(places)), :, np.searchsorted(pool, places + rows.start)]
            best = cosines.max(-1) - 1e-12
            ties = (cosines >= best[..., None]).sum(-1)  # equal vectors share the credit
            found[places] = np.where(np.isnan(own), np.nan, (own >= best) / np.maximum(ties, 1))
            chance[places] = 1 / len(pool)
        return found, chance
