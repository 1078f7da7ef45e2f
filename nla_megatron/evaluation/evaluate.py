"""The whole job. One model is in memory at a time, and each saves its work in parts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nla_megatron.console import say
from nla_megatron.data.atomic import check_writable, writing
from nla_megatron.data.report_file import REPORT, ModelRecord, read_report
from nla_megatron.data.row_readers import TEXT
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.evaluation.closeness import Closeness
from nla_megatron.evaluation.earlier import Earlier
from nla_megatron.evaluation.explanations import Stored, VerbalizerChoice, Written
from nla_megatron.evaluation.held_out import HeldOut
from nla_megatron.evaluation.judge import Judge, JudgeChoice
from nla_megatron.evaluation.reconstructing import (
    WRONG_LAYER,
    Reconstructing,
    Texts,
    edits_of,
)
from nla_megatron.evaluation.reporting import Circumstances, write_report
from nla_megatron.evaluation.row_table import Columns, judged_columns, wording_columns
from nla_megatron.evaluation.subject import CANDIDATES, Subject
from nla_megatron.results.vectors import are_one_model, check_width
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank, use_layout
from nla_megatron.weights.model_source import ModelSource, open_subject


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    data: str
    output: Path
    reconstructor: ModelSource
    verbalizer: VerbalizerChoice | None
    base_model: str | None
    adapter_base: str | None
    against: Path | None
    judge: JudgeChoice | None
    layout: Layout


class Evaluation:
    """All ranks make one, which checks all that needs no weights, and then `run` it."""

    def __init__(self, settings: EvaluationSettings) -> None:
        self._settings, self._output, self._left_out = settings, settings.output, list[str]()
        held_out = self._held_out = HeldOut(settings.data)
        self._reconstructing = Reconstructing(settings.reconstructor, held_out, settings.layout)
        self._tokenizer = settings.reconstructor.tokenizer
        self._check_pair_fits()
        self._explanations = (
            Written(settings.verbalizer, held_out, self._output, settings.layout)
            if settings.verbalizer
            else Stored(held_out, self._reconstructing.reader)
        )
        self._subject = self._find_subject()
        against = settings.against
        self._earlier = Earlier(against, held_out, self._output) if against else None
        self._earlier_reconstructing = self._find_earlier_reconstructor()
        self._check_output()
        self._judge = settings.judge and Judge(settings.judge, held_out, self._tokenizer)

    def run(self) -> None:
        judge, subject, explanations = self._judge, self._subject, self._explanations
        if judge:
            say(f"the judge, {judge.model.model}, will get at most {judge.most_calls:,} calls.")
        use_layout(self._settings.layout)
        if subject and self._held_out.vectors.base_model != subject.model.model:
            subject.check_made_the_vectors()

        explanations.make()
        if judge:
            judge.judge(explanations)
        self._reconstructing.make(self._texts_to_read, by_first_rank(self._key), self._output)
        if earlier := self._earlier_reconstructing:
            earlier.make(self._explanations_to_read, explanations.key, self._output)
        if subject:
            subject.make(explanations, self._reconstructing, self._output)
        by_first_rank(self._report)

    def _explanations_to_read(self, rows: range) -> list[Texts]:
        return [{"": explained.text} for explained in self._explanations[rows]]

    def _texts_to_read(self, rows: range) -> list[Texts]:
        judged, tokenizer = self._judge.judged if self._judge else {}, self._tokenizer
        earlier = self._earlier.explanations(rows) if self._earlier else []
        found: list[Texts] = []
        for row, (text, _, _, misled) in zip(rows, self._explanations[rows], strict=True):
            texts = {"": text, **self._reconstructing.floors_of(row, text)}
            texts |= edits_of(text, tokenizer)
            if row in judged:
                texts |= {f"{name}_": new for name, new in judged[row].rewrites.items()}
            if earlier:
                texts["earlier_verbalizer_"] = earlier[row - rows.start]
            if self._reconstructing.wrong_layer is not None:
                texts[WRONG_LAYER] = text if misled is None else misled
            found.append(texts)
        return found

    def _key(self) -> object:
        """Return what `_texts_to_read` depends on, besides the rows."""
        rewrites = self._judge and [each.rewrites for each in self._judge.judged.values()]
        earlier = self._earlier and self._earlier.report.model_dump_json()
        return self._explanations.key, rewrites, earlier

    def _columns(self) -> Iterator[Columns]:
        held_out, closeness = self._held_out, Closeness(self._held_out, self._reconstructing)
        for rows in held_out.slices:
            splices = self._subject.parts[rows] if self._subject else None
            continuations = splices["continuations"] if splices else {}
            explained = self._explanations[rows]
            columns = {
                **wording_columns(held_out, rows, explained, continuations, self._tokenizer),
                **closeness.columns(rows),
                **(judged_columns(rows, self._judge.judged) if self._judge else {}),
            }
            if splices:
                columns |= zip((f"{p}kl" for p in CANDIDATES), splices["kl"].T.numpy(), strict=True)
            if self._earlier_reconstructing:
                errors = self._earlier_reconstructing.parts[rows]["errors"]
                columns["earlier_reconstructor_mse"] = [row[""] for row in errors]
            yield columns

    def _report(self) -> None:
        if (judge := self._judge) and judge.unreadable:
            self._left_out.append(
                f"{judge.unreadable:,} of the judge's {judge.asked:,} answers were missing, cut "
                "off or unclear, and are not counted. Repeat the command to ask again for those "
                "that failed, with a higher --judge-max-tokens for those that were cut off."
            )
        circumstances = Circumstances(
            self._held_out,
            self._reconstructing.layer,
            self._models(),
            self._earlier,
            self._left_out,
        )
        store = self._reconstructing.parts.store
        with writing(self._output, store.kept):
            write_report(self._columns(), circumstances, self._output)
        store.delete()

    def _models(self) -> dict[str, ModelRecord]:
        stages = {"reconstructor": self._reconstructing, "subject": self._subject}
        stages_used = {role: stage.model for role, stage in stages.items() if stage}
        judge = {"judge": self._judge.model} if self._judge else {}
        verbalizer = {"verbalizer": model} if (model := self._explanations.model) else {}
        return verbalizer | stages_used | judge

    @property
    def _pair(self) -> list[ModelSource]:
        verbalizer = self._settings.verbalizer
        return [self._settings.reconstructor, *([verbalizer.source] if verbalizer else [])]

    def _check_pair_fits(self) -> None:
        vectors, layer = self._held_out.vectors, self._reconstructing.layer
        blocks = {self._held_out.name: vectors.layer}
        for source in self._pair:
            check_width(vectors, source)
            blocks[source.name] = (source.sidecar or Sidecar()).extract_layer
        for name, block in blocks.items():
            if block not in (None, layer):
                raise InputError(
                    f"{name} is for block {block}, but {self._pair[0].name} reconstructs block "
                    f"{layer}. The vectors and both halves of the pair must be for one block."
                )

    def _find_subject(self) -> Subject | None:
        """Return None, and note why, if there is no way to splice."""
        held_out, given = self._held_out, self._settings.base_model
        recorded = next(filter(None, (m.sidecar.base_model for m in self._pair if m.sidecar)), None)
        why, source = "no sidecar names the subject. Pass --base-model.", None
        try:
            if not (held_out.has_text & held_out.usual).any():
                why = f"the rows have no texts, which belong in a column {TEXT}."
            elif name := given or recorded or held_out.vectors.base_model:
                source = open_subject(name, self._settings.adapter_base)
        except InputError as error:
            if given:
                raise
            why = f"the subject cannot be opened: {error} Name a copy with --base-model."
        if source:
            return Subject(source, self._reconstructing.layer, held_out, self._settings.layout)
        if not are_one_model(held_out.vectors.base_model, given or recorded):
            raise InputError(
                f"the vectors in {held_out.name} are from {held_out.vectors.base_model}, but the "
                f"pair reads {given or recorded}. Extract vectors from that model. If the two are "
                "one model, name it with --base-model."
            )
        self._leave_out(f"KL recovered is left out, and predictions count as unsupported: {why}")
        return None

    def _find_earlier_reconstructor(self) -> Reconstructing | None:
        if self._earlier is None:
            return None
        try:
            source = self._earlier.reconstructor(self._settings.adapter_base)
        except InputError as error:
            self._leave_out(f"The earlier reconstructor did not read these explanations: {error}")
            return None
        return Reconstructing(source, self._held_out, self._settings.layout)

    def _check_output(self) -> None:
        """A report may be made again, say with a judge. One on another pair is not overwritten."""
        file = self._output / REPORT
        if self._output.is_file():
            raise InputError(f"{self._output} is a file. Give the name of a folder.")
        if file.exists():
            old, verbalizer = read_report(file), self._explanations.model
            new = [self._reconstructing.model, *([verbalizer] if verbalizer else [])]
            if old.vectors.checksum != self._held_out.checksum or old.pair != {
                m.checksum for m in new
            }:
                raise InputError(
                    f"{self._output} holds a report on another pair or other vectors. Name a new "
                    "folder, or delete that one."
                )
        check_writable(file)

    def _leave_out(self, sentence: str) -> None:
        say(f"warning: {sentence}")
        self._left_out.append(sentence)
