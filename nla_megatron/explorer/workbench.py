"""What the page can ask of the models. Each request is a generator of events, for the worker."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from nla_megatron.auditing import identity
from nla_megatron.data.disk_cache import digest
from nla_megatron.data.oracle import MARKER, oracle_prompt
from nla_megatron.data.precedence import Overrides
from nla_megatron.errors import InputError
from nla_megatron.explaining.explain import (
    load_verbalizer,
    subject_of,
    verbalizer_sidecar,
)
from nla_megatron.explorer.judge import Judge
from nla_megatron.explorer.marks import marks_of
from nla_megatron.explorer.page_marks import mark_all
from nla_megatron.explorer.protocol import Explain, Mark, Read, Sampling, Score, Steer
from nla_megatron.explorer.subject import Subject
from nla_megatron.explorer.view_format import View
from nla_megatron.explorer.views import as_html, places_of, view_of
from nla_megatron.explorer.worker import Events
from nla_megatron.pages.text_page import MEANINGS
from nla_megatron.prompts.templates import INJECT
from nla_megatron.results.vectors import Origin, check_fit
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.loading import fit_together
from nla_megatron.weights.model_source import AdapterBase, ModelSource

DRAFTS_SHOWN = 32
"""Unfinished explanations that a turn spells out. Decoding a whole batch's would slow a GPU."""


class Workbench:
    def __init__(
        self,
        verbalizer: ModelSource,
        overrides: Overrides,
        base_model: str | None,
        reconstructor: ModelSource | None,
        layout: Layout,
        adapter_base: AdapterBase = None,
    ) -> None:
        sidecar = verbalizer_sidecar(verbalizer, overrides)
        model, layer = subject_of(base_model, sidecar, adapter_base)
        verbalizer = verbalizer.at_layer(layer)
        reconstructor = reconstructor and reconstructor.at_layer(layer)
        model, verbalizer, reconstructor = fit_together(layout, model, verbalizer, reconstructor)
        origin = Origin(model, layer)
        check_fit(origin, verbalizer, (verbalizer.sidecar or sidecar).extract_layer)

        self._judge = Judge(reconstructor, origin, layout) if reconstructor else None
        self.subject = Subject(model, layer, layout, sidecar.layers or ())
        # Last, since its cache takes half of the memory that is left.
        self._verbalizer = load_verbalizer(verbalizer, overrides, layout)
        self._is_oracle = sidecar.injection_char == MARKER  # by the flag, or by its own sidecar

        self._models = {
            "vectors": self.subject.settings,
            "verbalizer": identity.of_verbalizer(verbalizer, sidecar, layout),
        }
        if self._judge:
            self._models["reconstructor"] = self._judge.settings
        self.identity = digest(*(model["id"] for model in self._models.values()))

    def describe(self) -> dict[str, Any]:
        return {
            "subject": self.subject.model.name,
            "layer": self.subject.layer,
            "layers": self.subject.layers,
            "scored_layers": self._judge.layers if self._judge else [],
            "chats": bool(self.subject.model.tokenizer.chat_template),
            "scores": self._judge is not None,
            "is_oracle": self._is_oracle,
            "models": self._models,
            "identity": self.identity,
            "meanings": MEANINGS,
        }

    def read(self, body: Read) -> Events:
        source, records, prompt_length = self.subject.read(body)
        yield view_of(source, records, self._models, body) | {"prompt_length": prompt_length}

    def explain(self, body: Explain) -> Events:
        layers: Sequence[int | None] = body.layers or [None] * len(body.places)
        if len(layers) != len(body.places):
            raise InputError(f"there are {len(body.places)} places and {len(layers)} layers.")
        vectors, prompt = self.subject.vectors_at(body.source, body.places, layers), None
        if body.question is not None:
            if not body.question.strip():
                raise InputError("the question is empty. Write what you want to know.")
            prompt = oracle_prompt(self.subject.layer, body.question, INJECT * len(vectors))
        sampling = vars(body.sampling)
        for turn in self._verbalizer.stream(vectors, prompt=prompt, layer=body.layers, **sampling):
            ended = [draft for draft in turn if draft.status != "writing"]
            shown = [draft for draft in turn if draft.status == "writing"][:DRAFTS_SHOWN]
            yield [
                {"index": draft.index, "explanation": draft.text, "status": draft.status}
                for draft in ended + shown
            ]

    def score(self, body: Score) -> Events:
        places = [claim.place for claim in body.claims]
        is_first = np.equal(places, 0) & bool(body.source.ids)
        layers = [claim.layer for claim in body.claims]
        vectors = self.subject.vectors_at(body.source, places, layers)
        yield (yield from self._needed_judge.score(body.claims, vectors, is_first))

    def mark(self, body: Mark) -> Events:
        yield (yield from marks_of(self.subject, self._judge, body))

    def save_page(self, view: View) -> Events:
        source = view.source if view.is_current else None
        places = places_of(view.source, [row.record for row in view.records])
        marks = yield from mark_all(self.subject, self._judge, view.records, source, places)
        yield {"text": as_html(view, marks)}

    def steer(self, body: Steer) -> Events:
        [vector] = self.subject.vectors(body.source, [body.place])
        shift = yield from self._needed_judge.shift(body.original, body.edited, vector)
        yield from self.subject.steer(body, body.strength * shift)

    def warm_up(self) -> None:
        """Do a little of everything, so that no click waits for a kernel to be compiled."""
        source, _, length = self.subject.read(Read(text="Warm up."))
        jobs: list[Events] = []
        for temperature in (0, 1):
            common = {
                "source": source,
                "sampling": Sampling(temperature=temperature, max_new_tokens=2),
            }
            # Triton compiles one kernel for a size of 1, one for multiples of 16, and a third.
            jobs += (self.explain(Explain.of(common | {"places": [0] * n})) for n in (1, 3, 16))
            if self._judge:
                edit = {"place": 0, "length": length, "original": "a", "edited": "b", "strength": 1}
                jobs.append(self.steer(Steer.of(common | edit)))
        for job in jobs:
            deque(job, maxlen=0)

    @property
    def _needed_judge(self) -> Judge:
        if self._judge is None:
            raise InputError("this needs a reconstructor. Start the server with --reconstructor.")
        return self._judge
