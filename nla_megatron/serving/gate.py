"""What every route shares: the API key, the limit on a body, and the form of a refusal."""

import hmac

from quart import Quart, Response, jsonify, request
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from nla_megatron.errors import InputError

MAX_BODY_BYTES = 64 * 2**20


def guard(app: Quart, api_key: str | None, *, keyless: str = "health_api") -> None:
    """Call this before adding other hooks, so that the key is checked ahead of them.

    The routes of the blueprint `keyless` need no key.
    """

    async def check_key() -> Response | None:
        sent, wanted = request.headers.get("Authorization", ""), f"Bearer {api_key}"
        if request.blueprint == keyless or hmac.compare_digest(sent.encode(), wanted.encode()):
            return None
        return refusal(401, "send the server's API key as `Authorization: Bearer KEY`.")

    if api_key:
        app.before_request(check_key)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.register_error_handler(InputError, _bad_request)
    app.register_error_handler(RequestEntityTooLarge, _too_large)
    app.register_error_handler(HTTPException, _as_json)
    app.after_request(_discard_unread_body)


def error_body(status: int, message: str) -> dict[str, dict[str, str]]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind}}


def refusal(status: int, message: str) -> Response:
    response: Response = jsonify(error_body(status, message))
    response.status_code = status
    return response


async def _bad_request(error: Exception) -> Response:
    return refusal(400, str(error))


async def _too_large(error: Exception) -> Response:
    return refusal(413, f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")


async def _as_json(error: HTTPException) -> Response:
    response = refusal(error.code or 500, str(error.description))
    response.headers.extend(pair for pair in error.get_headers() if pair[0] != "Content-Type")
    return response


async def _discard_unread_body(response: Response) -> Response:
    """Hypercorn hangs up, unannounced, after a reply that comes before the body's end."""
    try:
        async for _ in request.body:
            pass
    except RequestEntityTooLarge:
        response.headers["Connection"] = "close"
    return response
