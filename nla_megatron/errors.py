"""The errors that a user can mend. Commands print them as one message, with no traceback."""


class InputError(ValueError):
    """A file, flag or request is wrong. The message names the cause and the fix."""


class WriteError(InputError, OSError):
    """The disk refused a file. The message names it, and says what was kept."""


class Stopped(KeyboardInterrupt):
    """A signal ended a command, which first put its work in order."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class InjectionError(RuntimeError):
    """Vectors and sites do not match, or a vector did not reach the model."""


class CheckFailed(RuntimeError):
    """A command that proves something, such as `verify`, found it untrue."""


USER_ERRORS = (InputError, InjectionError, CheckFailed)


def not_finite(dtype: object) -> str:
    """Return what to say when a model overflows, whichever command ran it."""
    return (
        f"the model gave a vector that is not finite in {dtype}. Use --bf16 or --nla-fp32, or "
        "check its weights."
    )


def cause_of(error: BaseException) -> str:
    """Return, on one line, all that another library's error says, and what led to it."""
    text = " ".join(str(error).split()) or type(error).__name__
    deeper = cause_of(error.__cause__) if error.__cause__ else ""
    return text if deeper in text or isinstance(error, InputError) else f"{text} ({deeper})"
