"""The models of an audit: checked against each other first, and then loaded side by side."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from nla_megatron.auditing import identity
from nla_megatron.data.precedence import Overrides
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.explaining.explain import load_verbalizer, subject_of, verbalizer_sidecar
from nla_megatron.results.vectors import Origin, check_fit
from nla_megatron.roles.extractor import Extractor
from nla_megatron.roles.reconstructor import Reader, Reconstructor
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.loading import fit_together
from nla_megatron.weights.model_source import AdapterBase, ModelSource, open_model, open_subject


@dataclass(frozen=True, kw_only=True)
class Sources:
    verbalizer: ModelSource
    overrides: Overrides
    sidecar: Sidecar
    """The verbalizer's, settled."""
    subject: ModelSource
    layer: int
    reconstructor: ModelSource | None
    minus: ModelSource | None
    """A second subject, whose vector at each token is taken from the first's."""

    @classmethod
    def open(
        cls,
        verbalizer: Any,
        reconstructor: Any,
        *,
        base_model: Any,
        minus: Any,
        overrides: Overrides,
        adapter_base: AdapterBase,
        fp8: bool,
    ) -> Self:
        """Each model is a name or a folder. No weights are read."""
        source = open_model(verbalizer, adapter_base, fp8=fp8)
        sidecar = verbalizer_sidecar(source, overrides)
        subject, layer = subject_of(base_model, sidecar, adapter_base)
        source = source.at_layer(layer)
        ar = open_model(reconstructor, adapter_base, fp8=fp8) if reconstructor else None
        other = open_subject(minus, adapter_base) if minus else None
        sources = cls(
            verbalizer=source,
            overrides=overrides,
            sidecar=sidecar,
            subject=subject,
            layer=layer,
            reconstructor=ar and ar.at_layer(layer),
            minus=other,
        )
        sources._check()
        return sources

    @property
    def by_role(self) -> dict[str, ModelSource]:
        roles = ("subject", "minus", "verbalizer", "reconstructor")
        return {role: source for role in roles if (source := getattr(self, role))}

    @property
    def longest(self) -> int:
        """The most tokens that the subject reads."""
        return min(source.architecture.positions for source in (self.subject, self.minus) if source)

    def makers(self, layout: Layout) -> dict[str, dict[str, Any]]:
        """Describe the models as the explorer does, so that it knows them wherever they lie."""
        found = {
            "vectors": identity.of_subject(self.subject, self.layer, self.minus),
            "verbalizer": identity.of_verbalizer(self.verbalizer, self.sidecar, layout),
        }
        if self.reconstructor:
            found["reconstructor"] = identity.of_reconstructor(self.reconstructor, layout)
        return found

    def _check(self) -> None:
        origin = Origin(self.subject, self.layer)
        check_fit(origin, self.verbalizer, (self.verbalizer.sidecar or self.sidecar).extract_layer)
        if self.reconstructor:
            Reader(self.reconstructor)
            check_fit(origin, self.reconstructor, self.reconstructor.layer)
        if other := self.minus:
            if other.lasting_name == self.subject.lasting_name:
                raise InputError(
                    f"{other.name} is the subject itself, so every difference is zero."
                )
            has_same_tokens = other.tokenizer.get_vocab() == self.subject.tokenizer.get_vocab()
            if Origin(other, self.layer).width != origin.width or not has_same_tokens:
                raise InputError(
                    f"{other.name} has another width or vocabulary than {self.subject.name}, so "
                    "their vectors cannot be subtracted. Name a fine-tune of it, or its base."
                )


class Models(ExitStack):
    """The roles, until this is closed. With `generates`, the subject is loaded whole."""

    def __init__(self, sources: Sources, layout: Layout, *, generates: bool) -> None:
        super().__init__()
        self.sources, options, layer = sources, vars(layout), sources.layer
        av, subject, ar, minus = fit_together(
            layout, sources.verbalizer, sources.subject, sources.reconstructor, sources.minus
        )
        with ExitStack() as loading:
            hold = loading.enter_context
            self.subject = hold(Extractor(subject, layer=layer, generates=generates, **options))
            self.minus = hold(Extractor(minus, layer=layer, **options)) if minus else None
            self.reconstructor = hold(Reconstructor(ar, **options)) if ar else None
            # Last, since its engine sizes its cache by the memory that is left.
            self.verbalizer = hold(load_verbalizer(av, sources.overrides, layout))
            self.enter_context(loading.pop_all())
