"""How a result names the model that made it."""

from typing import Any

from nla_megatron.data.disk_cache import digest
from nla_megatron.results.records import Record
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource


def identified(model: ModelSource, settings: Record, layout: Layout) -> dict[str, Any]:
    """Describe a model. Its id follows its weights and settings, so a move leaves it the same."""
    known = {name: value for name, value in settings.items() if value is not None}
    known["precision"] = str(layout.params_dtype).removeprefix("torch.")
    return {"model": model.lasting_name, **known, "id": digest(model.checksum, known)}
