"""A client of `nla-megatron serve`. It imports neither torch nor Megatron."""

import json
import math
import os
import ssl
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import httpx

from nla_megatron.data.vectors import as_rows, to_base64
from nla_megatron.errors import InputError
from nla_megatron.generation.requests import seed_of
from nla_megatron.prompts.templates import Explanation

API_KEY_VARIABLE = "NLA_API_KEY"

PLACES_HEADER = "NLA-Max-Requests"
"""How many answers a server writes at once. Those that do not say take one vector a request."""

_CONCURRENCY = 256
_MOST_VECTORS = 64
"""In one request, so that it stays far below the limit on a body."""


class Client:
    """Explains vectors through a running server.

    Args:
        url: The server's address, such as `http://127.0.0.1:5000`, with or without `/v1`.
        api_key: Defaults to the environment's `NLA_API_KEY`.
        concurrency: How many requests to keep in flight. Each carries as many vectors as lets
            the default fill the server's batch twice over.
        timeout: Seconds to wait for each request's answers.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        concurrency: int = _CONCURRENCY,
        timeout: float = 600,
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError(f"the url must start with http:// or https://, and {url!r} does not.")
        if concurrency < 1:
            raise InputError(f"concurrency must be 1 or more, not {concurrency}.")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._concurrency, self._timeout = concurrency, timeout
        self._tls = ssl.create_default_context()  # once: it takes longer than a request
        self._headers = {"Content-Type": "application/json"}
        if key := api_key or os.getenv(API_KEY_VARIABLE):
            self._headers["Authorization"] = f"Bearer {key}"

    def explain(
        self,
        vectors: Any,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
    ) -> list[str]:
        """Return one explanation for each raw vector, in order, as `Verbalizer.explain` does.

        Raises:
            InputError: A vector or a setting is wrong, or the server refused the key.
            ConnectionError: The server cannot be reached, or failed.
        """
        about = self._call("nla")
        model, places = about.json(), int(about.headers.get(PLACES_HEADER, 0))
        rows = as_rows(vectors, model["d_model"])
        size = min(max(math.ceil(2 * places / _CONCURRENCY), 1), _MOST_VECTORS)
        route, body = "nla/explain", dict[str, Any]()
        if not places:
            route, body = (
                "chat/completions",
                {"messages": [{"role": "user", "content": model["prompt"]}]},
            )
        body |= {"temperature": temperature, "top_k": 0, "top_p": top_p}
        # The last field leaves the token ids out of the reply.
        body |= {"max_tokens": max_new_tokens, "prevent_retokenization": False}

        def explain_from(start: int) -> list[str]:
            nla = {"vectors": [to_base64(row) for row in rows[start : start + size]]}
            reply = self._call(route, body | {"nla": nla, "seed": seed_of(seed, start)})
            return [_explanation(choice) for choice in reply.json()["choices"]]

        with ThreadPoolExecutor(self._concurrency) as pool:
            return list(chain.from_iterable(pool.map(explain_from, range(0, len(rows), size))))

    def _call(self, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        # A connection of its own: the server deals connections out to its front ends.
        try:
            response = httpx.request(
                "GET" if body is None else "POST",
                f"{self._url}/v1/{route}",
                content=None if body is None else json.dumps(body),
                headers=self._headers,
                timeout=self._timeout,
                verify=self._tls,
                follow_redirects=True,
            )
        except (httpx.RequestError, httpx.InvalidURL) as error:
            raise ConnectionError(f"no answer from {self._url}: {error}") from None
        if not response.is_success:
            kind = ConnectionError if response.is_server_error else InputError
            raise kind(f"{response.url} answered {response.status_code}: {_cause(response)}")
        return response


def _explanation(choice: dict[str, Any]) -> str:
    ended = choice["finish_reason"] != "length"
    return Explanation.of(choice["message"]["content"] or "", ended=ended).text


def _cause(response: httpx.Response) -> str:
    try:
        return response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        return response.text[:500]
