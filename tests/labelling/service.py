"""What the tests of `label` share: data to label, and an endpoint that misbehaves on demand."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet as pq
import torch

from nla_megatron.extraction.training_files import part_table, write_datasets
from tests.tiny import AR_TEMPLATE, tiny_sidecar, tiny_vectors

TEXT = "detokenized_text_truncated"
ASK = "In <explanation> tags: {text}"
DROP = object()


def save_extraction(folder, texts, *, ids=None, layers=(2,)):
    """Write what `extract` would, with a row for each text and nothing held out."""
    rows = [
        {"doc_id": str(name), "n_raw_tokens": len(text), TEXT: text, "label": "x"}
        for name, text in zip(ids or range(len(texts)), texts, strict=True)
    ]
    vectors = torch.tensor(tiny_vectors(len(rows) * len(layers))).view(len(rows), len(layers), -1)
    table = part_table([row | {"held_out": False} for row in rows], layers, vectors)
    pq.write_table(table, part := folder.with_suffix(".part"))
    write_datasets([part], layers, folder, tiny_sidecar(ar_template=AR_TEMPLATE))
    return folder


def files_of(folder):
    return {file.stem: pq.read_table(file).to_pylist() for file in folder.glob("*.parquet")}


def completion(content, finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "model": "big-2031"}


def error(status, message, *, code=None, **headers):
    return status, {"error": {"message": message, "code": code}}, headers


def describe(text):
    return completion(f"Well.\n<explanation>\nabout [{text}]\n</explanation>")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][0]["content"].removeprefix(ASK.removesuffix("{text}"))
        call = {"text": text, "body": body, "key": self.headers["Authorization"]}
        self.server.calls.append(call | {"time": time.monotonic()})
        if (reply := self.server.respond(text)) is DROP:
            self.close_connection = True
            return
        status, content, *headers = reply
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in dict(*headers, content_length=len(data)).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Service(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), Handler)
        self.respond, self.calls = respond, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    @property
    def texts(self):
        return [call["text"] for call in self.calls]


@contextmanager
def serving(respond=describe):
    with Service(respond) as service:
        threading.Thread(target=service.serve_forever, args=[0.01]).start()
        try:
            yield service
        finally:
            service.shutdown()
