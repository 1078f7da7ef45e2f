"""A Hugging Face Hub on loopback, which serves folders as repositories."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


@contextlib.contextmanager
def serving(root, cache):
    """Serve `root/org/name` to this process, and to a cold one with the hub's `environment`.

    The hub also has the files that it `sent`, and a `refusal` to set.
    """
    hub = SimpleNamespace(sent=[], refusal=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.refusal or self.answer(unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def answer(self, path):
            found = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
            if not found or not (folder := root / found[2]).is_dir():
                return 401, {"X-Error-Code": "RepoNotFound"}, b""
            if found[4] not in (None, "main", COMMIT):
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            if found[1]:
                return 200, {}, json.dumps(listing(folder, found[2], found[3], found[5])).encode()
            if not (file := folder / found[5]).is_file():
                return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
            hub.sent += [found[5]] * (self.command == "GET")
            return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(file)}"'}, file.read_bytes()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        hub.environment = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        hub.environment |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        with (
            # First, since these import clients that would keep the next line's address for good.
            mock.patch("huggingface_hub.hf_api.api.endpoint", url),
            mock.patch("transformers.utils.hub._hf_api", None, create=True),
            mock.patch.multiple(
                "huggingface_hub.constants",
                ENDPOINT=url,
                HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
                HF_HUB_CACHE=str(cache),
                HF_HUB_OFFLINE=False,
                HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
                HF_HUB_DISABLE_TELEMETRY=True,
            ),
        ):
            yield hub
        server.shutdown()


def digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


def listing(folder, name, kind, inside):
    files = {
        str(f.relative_to(folder)): f for f in (folder / (inside or "")).rglob("*") if f.is_file()
    }
    if kind == "tree":
        return [
            {"type": "file", "path": path, "size": file.stat().st_size, "oid": digest(file)}
            for path, file in files.items()
        ]
    return {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
