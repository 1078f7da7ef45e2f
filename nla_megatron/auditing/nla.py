"""A pair and its subject as one object, for a program or a notebook."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

from nla_megatron.auditing.choice import Choice
from nla_megatron.auditing.models import Models, Sources
from nla_megatron.auditing.readout import Readout
from nla_megatron.auditing.rows import Activations, Chosen, Sampling
from nla_megatron.auditing.transcript import Transcript
from nla_megatron.data.chats import is_chat
from nla_megatron.data.documents import document_of
from nla_megatron.data.precedence import Overrides
from nla_megatron.errors import InputError
from nla_megatron.generation.requests import Decoding
from nla_megatron.roles.extractor import Extractor, warn_of_unwritten
from nla_megatron.roles.reconstructor import Reconstructor
from nla_megatron.roles.role import Role
from nla_megatron.roles.verbalizer import Verbalizer
from nla_megatron.runtime.layout import Layout, LayoutOptions
from nla_megatron.runtime.ranks import by_first_rank
from nla_megatron.weights.model_source import AdapterBase


class NLA(Role[Models]):
    """A verbalizer, its reconstructor if you have one, and the subject that they explain.

    Under torchrun, every rank builds one and makes the same calls, and each gets all results.

    Args:
        verbalizer: A Hugging Face name or folder, a Megatron checkpoint or a LoRA adapter. Its
            sidecar names the subject and the layer.
        reconstructor: The same. With one, each explanation gets a `cosine`.
        base_model: Another subject of the same width, such as a fine-tune.
        layer: The subject's block, for a pair that reads several.
        minus: A second subject. What is explained is then the first's vector less this one's.
        sidecar: The path of a sidecar that beats the verbalizer's own.
        generates: Load the whole subject, which `at="entropy:N"` and `extractor.generate` need.
        adapter_base: The model under a LoRA adapter, where the one that it records is missing.
            A list of `"ADAPTER=MODEL"` gives each adapter its own, the subject too.
        fp8: Quantize the pair, as for `Verbalizer`. The subject stays exact.
        layout: `dtype`, and Megatron's flags for parallelism, as for `Verbalizer`.
    """

    def __init__(
        self,
        verbalizer: str | Path,
        reconstructor: str | Path | None = None,
        *,
        base_model: str | Path | None = None,
        layer: int | None = None,
        minus: str | Path | None = None,
        sidecar: str | Path | None = None,
        generates: bool = False,
        adapter_base: AdapterBase = None,
        fp8: bool = False,
        **layout: Unpack[LayoutOptions],
    ) -> None:
        sources = Sources.open(
            verbalizer,
            reconstructor,
            base_model=base_model,
            minus=minus,
            overrides=Overrides(sidecar=sidecar, extract_layer=layer),
            adapter_base=adapter_base,
            fp8=fp8,
        )
        super().__init__(Models(sources, Layout(**layout), generates=generates))

    @property
    def extractor(self) -> Extractor:
        return self._loaded.subject

    @property
    def verbalizer(self) -> Verbalizer:
        return self._loaded.verbalizer

    @property
    def reconstructor(self) -> Reconstructor | None:
        return self._loaded.reconstructor

    def close(self) -> None:
        """Free all of the models, as the end of a `with` does. Safe to call again."""
        for models in self._held:
            models.close()
        super().close()

    def read(
        self,
        texts: Any,
        *,
        at: str = "all",
        roles: str | Sequence[str] | None = None,
        samples: int = 1,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
    ) -> Readout:
        """Explain tokens of a text, of a chat, or of each in a list, as `scan` does.

        Args:
            at: `all`, `last`, `before-answer`, `random:N`, `every:K` or `entropy:N`.
            roles: Choose only among the tokens that these roles wrote in a chat.
            samples: How many independent explanations each token gets.
            seed: With `scan`'s `--seed`, the rows are those of a scan of these texts.

        Raises:
            InputError: A setting is out of range, or a text is bad or too long, or has no token
                to explain. The message gives its number, which is also its `doc_id`.
        """
        models, choice = self._loaded, Choice.of(at, roles)
        decoding = Decoding(temperature=temperature, top_p=top_p, max_new_tokens=max_new_tokens)
        seed = by_first_rank(lambda: secrets.randbits(62)) if seed is None else int(seed)
        sampling = Sampling(decoding, samples, seed)
        chosen = list(_choose(texts, models.sources, choice, seed))
        if not chosen:
            raise InputError("there is no text to read.")
        read = Activations.read(models, chosen, choice)
        rows, tally = read.explained(models, sampling, with_vectors=False)
        return Readout(
            rows, tally, read.vectors, [each.transcript for each in chosen], models.sources
        )


def _choose(texts: Any, sources: Sources, choice: Choice, seed: int) -> Iterator[Chosen]:
    subject, longest = sources.subject, sources.longest
    if hasattr(texts, "iterrows"):  # a DataFrame, over whose column names a loop would go
        texts = texts.to_dict("records")
    is_one = isinstance(texts, str) or is_chat(texts) or not hasattr(texts, "__iter__")
    for index, text in enumerate([texts] if is_one else texts):
        document = document_of(str(index), text)
        try:
            read = Transcript(
                document, subject.tokenizer, longest, awaits_answer=choice.awaits_answer
            )
            if read.unread:
                raise InputError(
                    f"it has {longest + read.unread} tokens, and {subject.name} reads at most "
                    f"{longest}. Shorten it."
                )
            if not (positions := choice.positions(read, seed, index)):
                raise InputError(f"it has no token for {choice}.")
        except InputError as error:
            raise InputError(f"document {index}: {error}") from None
        if document.chat:
            warn_of_unwritten(subject, document.chat, f"document {index}")
        yield Chosen(index, read, positions)
