"""One question by either route, streamed or not, with the reply in one form."""

import codecs
from collections import defaultdict
from dataclasses import dataclass, field

from tests.verbalizers import chat

WAYS = [(route, stream) for route in ("completions", "chat") for stream in (False, True)]


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    ids: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    bytes: list = field(default_factory=list)
    offsets: list = field(default_factory=list)
    log_probs: list = field(default_factory=list)
    tops: list = field(default_factory=list)
    arguments: list = field(default_factory=list)

    def add(self, choice):
        said = choice.get("message") or choice.get("delta") or {}
        self.text += choice.get("text") or said.get("content") or ""
        self.reasoning += said.get("reasoning_content", "")
        self.finish_reason = choice["finish_reason"]
        self.ids += (choice | said).get("generation_token_ids", [])
        functions = [call["function"] for call in said.get("tool_calls", [])]
        self.arguments += [f["arguments"] for f in functions if "arguments" in f]
        scores = choice["logprobs"] or {"content": []}
        for entry in scores.get("content", []):
            self.tokens.append(entry["token"])
            self.bytes.append(bytes(entry["bytes"]))
            self.log_probs.append(entry["logprob"])
            self.tops.append([(top["token"], top["logprob"]) for top in entry["top_logprobs"]])
        if "tokens" in scores:
            self.tokens += scores["tokens"]
            self.bytes += map(_bytes_of, scores["tokens"])
            self.offsets += scores["text_offset"]
            self.log_probs += scores["token_logprobs"]
            self.tops += [top and list(top.items()) for top in scores["top_logprobs"] or []]


@dataclass
class Reply:
    answers: list
    usage: dict
    model: str


def ask(server, route, stream, prompt, *, key="none", logprobs=None, **fields):
    """Greedy by default. On both routes, `logprobs` is the number of top tokens."""
    fields = {"temperature": 0, "max_tokens": 8} | fields
    if stream:
        fields["stream_options"] = {"include_usage": True}
    client, request = server.openai(key), {"model": "any", "stream": stream, "extra_body": fields}
    if route == "chat":
        fields |= {} if logprobs is None else {"logprobs": True, "top_logprobs": logprobs}
        messages = chat(prompt) if isinstance(prompt, str) else prompt
        got = client.chat.completions.create(messages=messages, **request)
    else:
        got = client.completions.create(prompt=prompt, logprobs=logprobs, **request)
    parts = [part.to_dict(warnings=False) for part in (got if stream else [got])]
    answers = defaultdict(Answer)
    for choice in (choice for part in parts for choice in part["choices"]):
        answers[choice["index"]].add(choice)
    [model] = {part["model"] for part in parts}
    return Reply([answers[index] for index in range(len(answers))], parts[-1]["usage"], model)


def _bytes_of(token):
    if not token.startswith("bytes:"):
        return token.encode()
    return codecs.decode(token.removeprefix("bytes:"), "unicode_escape").encode("latin-1")
