"""What we make of Megatron's app in each front-end process: our routes, behind our gate."""

import gc
import time
from collections.abc import Callable
from typing import Any

import torch
from quart import Quart, Response, request
from werkzeug.exceptions import NotFound
from werkzeug.routing import PathConverter

from nla_megatron.compat.server_processes import replace_routes
from nla_megatron.errors import InputError
from nla_megatron.generation.contract import Contract
from nla_megatron.prompts.markers import NO_MARKER
from nla_megatron.prompts.templates import av_prompt
from nla_megatron.serving.client import PLACES_HEADER
from nla_megatron.serving.gate import guard, refusal


def extend_app(
    contract: Contract,
    name: str,
    places: int,
    api_key: str | None,
    app: Quart,
    all_are_warm: Callable[[], bool],
) -> None:
    """`places` is how many requests the engines run at once."""
    from nla_megatron.serving.routes import Routes

    async def hold_health_back() -> Response | None:
        if request.blueprint == "health_api" and not all_are_warm():
            return refusal(503, "the server is still starting.")
        return None

    guard(app, api_key)
    routes = Routes(contract, name, app.config)
    replace_routes(app, completions=routes.completions, chat=routes.chat)
    app.post("/v1/nla/explain")(routes.explain)
    _describe_model(app, contract, name, places)
    app.before_request(hold_health_back)
    app.before_request(_check_other_posts)
    routes.warm_up()
    # Finished requests leave cycles, which Python lets pile up in proportion to all the objects
    # that it tracks. Most of those came with importing Megatron, so stop tracking them.
    gc.freeze()
    gc.collect()


class _ModelName(PathConverter):
    regex, part_isolating = ".+", False  # a folder's may start with a slash


def _describe_model(app: Quart, contract: Contract, name: str, places: int) -> None:
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "nla-megatron"}
    app.url_map.converters.update(model=_ModelName)

    @app.get("/models")
    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/models/<model:wanted>")
    @app.get("/v1/models/<model:wanted>")
    async def find_model(wanted: str) -> dict[str, Any]:
        if wanted != name:
            raise NotFound(f"this server's one model is {name}.")
        return model

    @app.get("/v1/nla")
    async def describe_sidecar() -> tuple[dict[str, Any], dict[str, str]]:
        if contract.sidecar is None:
            raise InputError(NO_MARKER)
        body = {"d_model": contract.sidecar.d_model, "prompt": av_prompt(contract.sidecar)}
        return body, {PLACES_HEADER: str(places)}


async def _check_other_posts() -> None:
    """Megatron's remaining routes would ignore a body, and a vector in it."""
    if request.method == "POST" and request.blueprint == "profile_api":
        if await request.get_data():
            raise InputError(f"{request.path} takes no body.")
        if not torch.cuda.is_available():
            raise InputError("the CUDA profiler needs a GPU.")
