"""Asking a labeller about many texts, and never twice about one."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from nla_megatron.console import progress, say
from nla_megatron.errors import InputError
from nla_megatron.labelling.answer_store import AnswerStore
from nla_megatron.labelling.instruction import Instruction, Reply, Status
from nla_megatron.labelling.labeller import Labeller

HOPELESS = 100
"""So many new answers in a row without a label end a run, before it has paid for thousands."""

_SUFFIX = ".answers.sqlite"
_REMEDIES: dict[Status, str] = {
    "cut_off": "A higher {limit_flag} asks again for these alone.",
    "untagged": "Name no <explanation> tags in the instruction to take answers as they are.",
    "failed": "Repeat the command to ask again for these.",
}


def answers_beside(output: Path) -> Path:
    return Path(f"{output.resolve()}{_SUFFIX}")


class Asker:
    """A labeller, its instruction, and the file that keeps its answers."""

    def __init__(
        self, labeller: Labeller, instruction: Instruction, answers: Path, limit_flag: str
    ) -> None:
        self.labeller, self.instruction, self._limit_flag = labeller, instruction, limit_flag
        self.store = self._open(answers)

    def close(self) -> None:
        self.store.close()

    def ask(self, texts: Callable[[], Iterator[str]], purpose: str) -> None:
        """Get the answers that are missing. `texts` starts a pass over all that are wanted."""

        def unanswered() -> Iterator[str]:
            seen = set()
            for text in texts():
                prompt = self.instruction.prompt(text)
                if (key := self.store.key(prompt)) not in seen:
                    seen.add(key)
                    if not (self.store.is_settled(prompt) or self.label(text)):
                        yield prompt

        missing, in_vain = sum(1 for _ in unanswered()), 0

        def keep(answers: list[tuple[str, Reply]]) -> None:
            nonlocal in_vain
            # Texts that are asked again failed before, so they say little about the labeller.
            new = [reply for prompt, reply in answers if prompt not in self.store]
            self.store.add(answers)
            bar.update(len(answers))
            for reply in new:
                in_vain = 0 if self.instruction.label_in(reply)[1] else in_vain + 1
            if new and in_vain >= HOPELESS:
                raise InputError(f"{in_vain} answers in a row had no label. {self.why(new[-1])}")

        say(f"{purpose} {self.labeller.name} is asked for {missing:,} answers.")
        if missing:
            self._point_to_other_stores(unanswered)
            with progress("Asking", missing, "answers") as bar:
                self.labeller.answer(unanswered, keep)

    def reply(self, text: str) -> Reply:
        return self.store[self.instruction.prompt(text)]

    def label(self, text: str) -> str:
        """Return the usable part of the answer, which is empty if there is none."""
        return self.instruction.label_in(self.reply(text))[1]

    def why(self, unusable: Reply) -> str:
        status, _ = self.instruction.label_in(unusable)
        cause = f"{status.replace('_', ' ').capitalize()}, as in {unusable.text[:200]!r}."
        return f"{cause} {_REMEDIES.get(status, '').format(limit_flag=self._limit_flag)}".rstrip()

    def _open(self, answers: Path) -> AnswerStore:
        labeller, decoding = self.labeller, self.labeller.decoding
        identity = {"model": labeller.identity, "temperature": decoding.temperature}
        return AnswerStore(answers, identity | labeller.options, decoding.max_new_tokens)

    def _point_to_other_stores(self, prompts: Callable[[], Iterator[str]]) -> None:
        own = self.store.path.resolve()
        nearby = (own.parent, Path.cwd())
        for file in sorted({f for folder in nearby for f in folder.glob(f"*{_SUFFIX}")} - {own}):
            with contextlib.suppress(InputError), contextlib.closing(self._open(file)) as other:
                if count := sum(map(other.is_settled, prompts())):
                    say(
                        f"warning: {file} already has {count:,} of these answers. To use them "
                        f"and not pay again, interrupt this run and add --answers {file}"
                    )
