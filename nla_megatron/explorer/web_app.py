"""The page's files, and its requests: each is answered with JSON Lines, as the events come."""

import asyncio
import contextlib
import os
import signal
import socket
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import partial
from typing import Any

import hypercorn
import hypercorn.asyncio
import orjson
from quart import Blueprint, Quart, Response, abort, request

from nla_megatron.auditing.scan_folder import FinishedScan
from nla_megatron.console import say
from nla_megatron.errors import USER_ERRORS
from nla_megatron.explorer import protocol, view_files, views
from nla_megatron.explorer.same_site import keep_other_sites_out
from nla_megatron.explorer.transcripts import Transcripts
from nla_megatron.explorer.view_format import View
from nla_megatron.explorer.workbench import Workbench
from nla_megatron.explorer.worker import Events, Worker
from nla_megatron.pages.templates import style_sheet
from nla_megatron.serving.client import API_KEY_VARIABLE
from nla_megatron.serving.gate import error_body, guard, refusal


def serve_page(
    bench: Workbench, scan: FinishedScan | None, listener: socket.socket, host: str
) -> None:
    """Serve until SIGTERM or SIGINT."""
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    config = hypercorn.Config.from_mapping(
        bind=f"fd://{listener.detach()}", loglevel="WARNING", graceful_timeout=1
    )
    with Worker() as worker:
        worker.submit(bench.warm_up).result()
        app = _app(bench, scan, worker, host)

        async def until_signalled() -> None:
            signalled = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, signalled.set)
            say(f"exploring on {url}")
            await signalled.wait()
            worker.refuse_more()  # or Hypercorn would wait for each stream to end

        asyncio.run(hypercorn.asyncio.serve(app, config, shutdown_trigger=until_signalled))
    say("stopped.")


def _app(bench: Workbench, scan: FinishedScan | None, worker: Worker, host: str) -> Quart:
    app, key = Quart(__name__, static_folder=None), os.getenv(API_KEY_VARIABLE)
    app.config["RESPONSE_TIMEOUT"] = None  # a long text takes many minutes on CPU
    keep_other_sites_out(app, host, has_key=bool(key))
    guard(app, key, keyless="page")
    app.register_blueprint(_page())

    description = bench.describe()
    jobs: dict[str, tuple[type[protocol.Checked], Callable[[Any], Events]]] = {
        "read": (protocol.Read, bench.read),
        "answer": (protocol.Continue, bench.subject.answer),
        "explain": (protocol.Explain, bench.explain),
        "score": (protocol.Score, bench.score),
        "steer": (protocol.Steer, bench.steer),
        "marks": (protocol.Mark, bench.mark),
        "html": (View, bench.save_page),
        "jsonl": (View, partial(views.as_json_lines, bench.subject)),
    }
    if scan:
        transcripts = Transcripts(scan, bench.subject)
        description["scan"] = transcripts.description
        jobs["transcripts"] = (protocol.ListTranscripts, transcripts.listing)
        jobs["transcript"] = (protocol.OpenTranscript, transcripts.open)

    def reply(events: Events) -> Response:
        return Response(_lines(worker.events_of(events)), mimetype="application/x-ndjson")

    @app.before_request
    async def check_models() -> Response | None:
        """A tab that outlived a restart would put the old models' names on the new ones' work."""
        if request.headers.get("X-NLA-Models", bench.identity) != bench.identity:
            return refusal(409, "the server was restarted, and its models have changed.")
        return None

    @app.post("/api/describe")
    async def describe() -> Response:
        return reply(event for event in [description])

    @app.post("/api/open")
    async def open_file() -> Response:
        name = request.args.get("name", "the file")
        return reply(view_files.open_file(bench.subject, name, await _body()))

    @app.post("/api/<name>")
    async def run(name: str) -> Response:
        kind, job = jobs.get(name) or abort(404)
        return reply(job(kind.of(await _body())))

    return app


def _page() -> Blueprint:
    """It needs no key: it holds nothing of the models', and is what asks for the key."""
    page = Blueprint("page", __name__, static_folder="static", static_url_path="/static")

    @page.get("/")
    async def index() -> Response:
        return await page.send_static_file("index.html")

    @page.get("/page.css")
    async def shared_style() -> Response:
        return Response(style_sheet(), mimetype="text/css")

    @page.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return page


async def _body() -> bytes:
    return await request.get_data(cache=True, as_text=False, parse_form_data=False)


async def _lines(events: AsyncGenerator[Any, None]) -> AsyncIterator[bytes]:
    """The status is sent before the work is done, so an error is one more event."""
    line = partial(orjson.dumps, option=orjson.OPT_APPEND_NEWLINE)
    try:
        async with contextlib.aclosing(events):
            async for event in events:
                yield line(event)
    except USER_ERRORS as error:
        yield line(error_body(400, str(error)))
    except Exception as error:  # such as a GPU out of memory, which the next request may not meet
        traceback.print_exception(error)
        yield line(error_body(500, f"the server failed: {type(error).__name__}: {error}"))
