"""How a scan and the explorer name the models that made a result.

An id follows a model's weights and settings, so a move leaves it the same.
"""

from typing import Any

from nla_megatron.data.disk_cache import digest
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.explaining.explain import settings_of
from nla_megatron.generation.requests import Decoding
from nla_megatron.results.records import Record
from nla_megatron.results.vectors import Origin
from nla_megatron.roles.reconstructor import Reader
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource


def of_subject(model: ModelSource, layer: int, minus: ModelSource | None = None) -> dict[str, Any]:
    named = Origin(model, layer).history["vectors"] | {"id": f"{model.checksum}-{layer}"}
    if minus is None:
        return named
    less = {"model": minus.lasting_name, "id": minus.checksum}
    return named | {key: f"{named[key]} less {less[key]}" for key in less}


def of_verbalizer(model: ModelSource, sidecar: Sidecar, layout: Layout) -> dict[str, Any]:
    """`sidecar` is settled. How tokens are drawn belongs to each result, not to the model."""
    settings = settings_of(sidecar, Decoding(), layout)
    fixed = {name: settings[name] for name in settings if name not in vars(Decoding())}
    return _identified(model, fixed, layout)


def of_reconstructor(model: ModelSource, layout: Layout) -> dict[str, Any]:
    reader = Reader(model)
    settings = {"layer": model.layer, "mse_scale": reader.norm or "raw", "prompt": reader.template}
    return _identified(model, settings, layout)


def _identified(model: ModelSource, settings: Record, layout: Layout) -> dict[str, Any]:
    known = {name: value for name, value in settings.items() if value is not None}
    known["precision"] = str(layout.params_dtype).removeprefix("torch.")
    return {"model": model.lasting_name, **known, "id": digest(model.checksum, known)}
