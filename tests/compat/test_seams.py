"""seams.txt lists all that compat/ patches in Megatron, and Megatron has all that it lists."""

import ast
import json
import re

import pytest

from tests.compat.seams import listed
from tests.launch import ROOT, python

LISTED = listed()
TREES = {f.stem: ast.parse(f.read_text()) for f in (ROOT / "nla_megatron/compat").glob("*.py")}
NOT_MEGATRONS = {"_exit", "_world", "_foreach_mul_", "nla_planner", "loglevel", "bind"}
NOT_MEGATRONS |= {"fused_weight_gradient_mlp_cuda"}
"""Python's, torch's, Hypercorn's, Apex's and ours."""


def as_text(node, constants):
    """Return the value of a string, an f-string or a constant's name."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(as_text(part, constants) for part in parts)
        case ast.FormattedValue(value=ast.Name(id=name)):
            return as_text(constants.get(name), constants)
    return "?"


def targets_in(tree):
    """Yield each `module:name` that is spelt out in `tree`."""
    constants = {
        ast.unparse(node.targets[0]): node.value
        for each in (TREES["engine_seams"], tree)  # which lends others the controller's name
        for node in each.body
        if isinstance(node, ast.Assign)
    }
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if call.args and re.fullmatch(r"megatron\S+:\S+", text := as_text(call.args[0], constants)):
            yield text


def names_in(tree):
    """Yield each name that `tree` overrides or assigns, or that is private, in another object."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="override" | "overriding"), args=[owner]):
                if not re.match("torch|module$", ast.unparse(owner)) or tree is not TREES["cpu"]:
                    yield from (keyword.arg for keyword in node.keywords if keyword.arg)
            case ast.FunctionDef(decorator_list=[ast.Name(id="_overrides")]):
                yield node.name
            case ast.AsyncFunctionDef(decorator_list=[ast.Name(id="_overrides")]):
                yield node.name
            case ast.Attribute(attr=name) if not name.startswith("__"):
                is_assigned = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) != "self"
                if is_assigned or name.startswith("_"):
                    yield name


def own_names_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=targets):
                stored = (part for target in targets for part in ast.walk(target))
                yield from (p.attr for p in stored if re.match(r"self\.\w+$", ast.unparse(p)))
            case ast.AnnAssign(target=ast.Attribute(attr=name)):
                yield name
            case ast.FunctionDef(name=name, decorator_list=[]) if name.startswith("_"):
                yield name


def unlisted_in(tree):
    known = {re.split("[.:]", symbol)[-1] for symbol in LISTED} | NOT_MEGATRONS
    names = set(names_in(tree)) - known - set(own_names_in(tree))
    return names | set(targets_in(tree)) - set(LISTED)


@pytest.fixture(scope="module")
def megatron():
    """Cold, so that it is Megatron as installed, with none of our patches."""
    return json.loads(python("-m", "tests.compat.seams", cold=True).stdout.splitlines()[-1])


@pytest.mark.parametrize("symbol", LISTED)
def test_megatron_has_the_symbol_with_its_parameters_and_a_rename_would_show(symbol, megatron):
    assert megatron["now"][symbol] == LISTED[symbol]
    assert megatron["after renaming"][symbol] != LISTED[symbol]


@pytest.mark.parametrize("module", sorted(TREES))
def test_all_that_compat_touches_is_listed(module):
    assert unlisted_in(TREES[module]) == set()


@pytest.mark.parametrize(
    "code",
    [
        "_A = 'megatron.core'; wrap(f'{_A}.utils:new', wrapper)",
        "override(controller, new=None)",
        "controller.new = None",
        "controller._new()",
        "class Engine:\n  @_overrides\n  def new(self): ...",
    ],
)
def test_a_patch_that_is_not_listed_is_found_in_any_form(code):
    [name] = unlisted_in(ast.parse(code))
    assert name.endswith("new")
