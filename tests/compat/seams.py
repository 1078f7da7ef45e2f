"""What seams.txt lists, and whether the installed Megatron has it. test_seams.py runs this."""

import contextlib
import dis
import inspect
import json
import pkgutil
from pathlib import Path
from unittest import mock


def listed():
    """Return each symbol's parameters, or "" for what is not a function."""
    symbols = {}
    for line in Path(__file__).with_name("seams.txt").read_text().splitlines():
        if line.startswith("megatron"):
            owner = line + ("." if ":" in line else ":")
        elif line.startswith(" "):
            name, bracket, parameters = line.strip().partition("(")
            symbols[owner + name] = bracket + parameters
    return symbols


def _split(symbol):
    module, _, path = symbol.partition(":")
    parent, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{parent}"), name


def _setters(owner, name):
    """Return the methods of a class that give its instances the attribute `name`."""
    methods = [m for base in getattr(owner, "__mro__", ()) for m in vars(base).values()]
    return [
        method
        for method in map(inspect.unwrap, filter(inspect.isfunction, methods))
        if name in method.__code__.co_names
        and ("STORE_ATTR", name) in ((i.opname, i.argval) for i in dis.get_instructions(method))
    ]


def found(symbol):
    """Return what `listed` should say of `symbol`, or None if Megatron lacks it."""
    try:
        owner, name = _split(symbol)
    except (ImportError, AttributeError):
        return None
    if not hasattr(owner, name):
        return "" if _setters(owner, name) else None
    if not inspect.isroutine(function := getattr(owner, name)):
        return ""
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(function).parameters.values()
    return f"({', '.join(stars.get(each.kind, '') + each.name for each in parameters)})"


@contextlib.contextmanager
def renamed(symbol):
    """Rename `symbol` in the running Megatron: where it is defined, and where it is assigned."""
    owner, name = _split(symbol)
    with contextlib.ExitStack() as undo:
        for home in getattr(owner, "__mro__", [owner, object])[:-1]:
            if name in vars(home):
                undo.callback(setattr, home, name, value := vars(home)[name])
                undo.enter_context(mock.patch.object(home, f"{name}_v2", value, create=True))
                delattr(home, name)
        for method in _setters(owner, name):
            undo.callback(setattr, method, "__code__", code := method.__code__)
            names = tuple(f"{name}_v2" if each == name else each for each in code.co_names)
            method.__code__ = code.replace(co_names=names)
        yield


if __name__ == "__main__":
    now = {symbol: found(symbol) for symbol in listed()}
    after_renaming = {}
    for symbol in (symbol for symbol in now if now[symbol] is not None):
        with renamed(symbol):
            after_renaming[symbol] = found(symbol)
    print(json.dumps({"now": now, "after renaming": after_renaming}))
