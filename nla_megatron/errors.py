"""The errors that a user can mend. Commands print them as one message, with no traceback."""


class InputError(ValueError):
    """A file, flag or request is wrong. The message names the cause and the fix."""


class InjectionError(RuntimeError):
    """Vectors and sites do not match, or a vector did not reach the model."""


class CheckFailed(RuntimeError):
    """A command that proves something, such as `verify`, found it untrue."""


USER_ERRORS = (InputError, InjectionError, CheckFailed)
