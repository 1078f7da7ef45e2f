"""`@FILE` on a command line, which stands for the flags in that file."""

import os
import re
import shlex
from argparse import ArgumentParser
from pathlib import Path

from nla_megatron.errors import InputError

_WORD = re.compile(r"""\\$|#.*|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+""")


class FlagFileParser(ArgumentParser):
    """With `fromfile_prefix_chars`, it reads each line of a file as a shell would."""

    def convert_arg_line_to_args(self, arg_line: str) -> list[str]:
        line = arg_line.lstrip("\N{BYTE ORDER MARK}").strip()
        # shlex alone would take the # of `run#2` for a comment.
        words = [word for word in _WORD.findall(line) if word != "\\" and word[0] != "#"]
        try:
            return [_unquoted(word) for word in words]
        except ValueError as error:
            raise InputError(
                f"cannot read this line of a flags file: {line}: {error}. Put a value in single "
                'quotes to take it as it stands, or in "double" ones if it has an apostrophe.'
            ) from None


def _unquoted(word: str) -> str:
    [value] = shlex.split(word)
    is_literal = word.startswith("'") or "='" in word or "\\$" in word
    if not is_literal and "$" in (value := os.path.expandvars(value)):
        raise ValueError("it names a variable that is not set")
    return str(Path(value).expanduser()) if word.startswith("~/") else value
