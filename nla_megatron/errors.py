"""The errors that a user can mend. Commands print them as one message, with no traceback."""


class InputError(ValueError):
    """A file, flag or request is wrong. The message names the cause and the fix."""


class InjectionError(RuntimeError):
    """Vectors and sites do not match, or a vector did not reach the model."""
