"""The package's shape: what it offers, which way its imports point, and where its patches are."""

import ast
import functools
import graphlib
import re
import sys

import pytest

import nla_megatron
from nla_megatron.cli import COMMANDS, main
from tests.launch import ROOT, python

PACKAGE = ROOT / "nla_megatron"
LAYERS = """__init__ errors console injection sampling kernels data prompts compat runtime models
flags flag_files weights generation roles results pages extraction explaining labelling evaluation
auditing training rl making serving plugin explorer verify demo cli __main__""".split()
"""The table in docs/architecture.md. Each may import itself and those before it."""

SETTINGS = re.compile(
    r"Namespace|(Model|PreTrained)?Config|ModuleSpec|\w*Submodules|SamplingParams|Response|Tokenizer"
    r"|AutogradContext"
)
"""The types that are there to be filled in: flags, configs, layer specs, and a few of others'."""

PATCHING = {"setattr", "delattr", "patch"}
PATCHING |= {"wrap", "wrapping", "skip", "override", "overriding", "adding"}


def modules():
    """Return each module's syntax tree, by its name inside the package."""
    files = {
        ".".join(f.relative_to(PACKAGE).with_suffix("").parts): f for f in PACKAGE.rglob("*.py")
    }
    return {name.removesuffix(".__init__"): ast.parse(f.read_text()) for name, f in files.items()}


def imports_of(name, tree, known):
    """Yield the package's modules that `tree` imports: in any form, and in any place."""
    for node in ast.walk(tree):
        paths = []
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        for top, *parts in (path.split(".") for path in paths):
            if top == "nla_megatron":
                prefixes = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
                yield next((prefix for prefix in prefixes if prefix in known), "__init__")


def import_graph(trees):
    # The public names load on first use: what `__init__` imports is for type checkers alone.
    return {name: set(imports_of(name, trees[name], trees)) for name in trees if name != "__init__"}


def imports_that_point_down(graph):
    def rank(module):
        return LAYERS.index(module.partition(".")[0])

    return [(name, other) for name in graph for other in graph[name] if rank(other) > rank(name)]


def patches_in(tree, package=()):
    """Return the source of each change to an attribute of something that is not ours to change.

    Ours are `self`, Python's own modules, and variables whose type is a setting or a class in the
    trees of `package`. What a variable is called counts for nothing.
    """
    our_classes, returns = definitions_in(tuple(package))
    imported = {
        (alias.asname or alias.name).partition(".")[0]: getattr(node, "module", None) or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }

    def root(node):
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
        return getattr(node, "id", None)

    def is_ours(owner, types):
        name, is_direct = root(owner), isinstance(owner, ast.Name)
        if SETTINGS.fullmatch(declared := types.get(name, "").strip("'")):
            return True
        is_pythons = imported.get(name) in sys.stdlib_module_names
        return is_direct and (name == "self" or is_pythons or declared in our_classes)

    def is_patch(node, types):
        def is_vars(of):
            return isinstance(of, ast.Call) and root(of) == "vars" and not is_ours(*of.args, types)

        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                return not is_ours(node.value, types)
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                is_theirs = imported.get(root(node), "").startswith(("torch", "megatron"))
                return is_theirs or is_vars(node.value)
            case ast.Call(func=ast.Attribute(attr="update" | "setdefault", value=ast.Call() as of)):
                return is_vars(of)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[owner, *_]):
                return name in PATCHING and not is_ours(owner, types)
        return False

    def search(node, types):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            types = types | declared_types(node, returns)
        if is_patch(node, types):
            yield ast.unparse(node)
        for child in ast.iter_child_nodes(node):
            yield from search(child, types)

    return list(search(tree, {}))


@functools.cache
def definitions_in(trees):
    """Return the names of the classes, and the type that each function returns."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    classes = {node.name for node in nodes if isinstance(node, ast.ClassDef)} | {"function"}
    returns = {n.name: ast.unparse(n.returns) for n in nodes if getattr(n, "returns", None)}
    megatrons = {"Engine", "HookedEngine"}  # but for a few methods
    return classes - megatrons, returns | dict.fromkeys(["parse_args", "get_args"], "Namespace")


def declared_types(function, returns):
    """Return the types of a function's variables, where it or what it calls declares them."""
    types = {}
    for node in ast.walk(function):
        match node:
            case ast.arg(arg=name, annotation=kind) if kind:
                types[name] = ast.unparse(kind)
            case ast.AnnAssign(target=ast.Name(id=name), annotation=kind):
                types[name] = ast.unparse(kind)
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=callee)):
                called = ast.unparse(callee).rpartition(".")[2]
                types.setdefault(name, returns.get(called, called))
            case ast.FunctionDef(name=name):
                types[name] = "function"
    return types


def private_names_in(tree):
    """Return the private attributes that `tree` reads, and the private names that it imports."""
    used = [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    used += [node.name for node in ast.walk(tree) if isinstance(node, ast.alias)]
    used += [
        getattr(node.args[1], "value", None)
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr")
    ]
    return {name for name in used if re.match(r"_[a-zA-Z]", str(name))}


def names_defined_in(tree):
    return {
        getattr(node, "name", None) or getattr(node, "attr", None) or node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        or (
            isinstance(getattr(node, "ctx", None), ast.Store)
            and isinstance(node, ast.Name | ast.Attribute)
        )
    }


def test_importing_the_package_loads_neither_torch_nor_megatron():
    code = "import sys, nla_megatron; print(*sys.modules)"
    loaded = python("-c", code, cold=True).stdout.split()
    assert "nla_megatron" in loaded
    assert not {"torch", "megatron"} & set(loaded)


def test_importing_a_role_loads_no_megatron():
    code = "import sys; from nla_megatron import NLA, Extractor, Reconstructor, Verbalizer"
    loaded = python("-c", f"{code}; print(*sys.modules)", cold=True).stdout.split()
    assert ("torch" in loaded, "megatron" in loaded) == (True, False)


@pytest.mark.parametrize("name", nla_megatron.__all__)
def test_each_public_name_exists_and_is_documented(name):
    assert getattr(nla_megatron, name).__doc__
    assert f"`{name}" in (ROOT / "docs" / "api.md").read_text("utf-8")


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in ("train", "verify")])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: nla-megatron {command}" in capsys.readouterr().out


def test_imports_point_up_the_architecture_table():
    graph = import_graph(modules())
    assert {name.partition(".")[0] for name in graph} == set(LAYERS[1:])
    assert imports_that_point_down(graph) == []


def test_imports_make_no_circle():
    order = list(graphlib.TopologicalSorter(import_graph(modules())).static_order())
    assert order.index("injection.plan") < order.index("cli.explain")


@pytest.mark.parametrize(
    "line",
    [
        "import nla_megatron.cli.train",
        "from nla_megatron import cli",
        "from nla_megatron.cli import train",
        "def late():\n    from nla_megatron.cli.train import main",
    ],
)
def test_an_import_that_points_down_is_found_in_any_form(line):
    graph = import_graph(modules() | {"data.new": ast.parse(line)})
    assert [name for name, _ in imports_that_point_down(graph)] == ["data.new"]


def test_nothing_outside_compat_assigns_to_megatrons_or_torchs_attributes():
    trees = modules()
    found = {name: patches_in(tree, trees.values()) for name, tree in trees.items()}
    assert found.pop("compat.cpu")
    assert {
        name: patches for name, patches in found.items() if patches and "compat" not in name
    } == {}


@pytest.mark.parametrize(
    "code",
    [
        "import torch; torch.cuda.synchronize = None",
        "from megatron.core import config; config.FLAG = 1",
        "import torch.distributed as dist; setattr(dist, 'barrier', None)",
        "from megatron.core import parallel_state; parallel_state.GROUPS['a'] = 1",
        "engine.controller._sampling = None",
        "self._engine.state = None",
        "vars(parameter)['sequence_parallel'] = True",
        "vars(module).update(forward=None)",
        "del model.decoder",
        "wrap('torch:zeros', wrapper)",
        "mock.patch('torch.zeros')",
        "override(engine, step=None)",
        "def f(layer: Any): layer.forward = None",
        "def f(args): vars(args).update(forward=None)",
        "def f(config: Config): pass\ndef g(config): config.forward = None",
    ],
)
def test_a_patch_is_found_in_any_form(code):
    assert len(patches_in(ast.parse(code))) == 1


def test_serving_and_generation_use_no_private_name_of_another_library():
    trees = {n: tree for n, tree in modules().items() if n.startswith(("serving", "generation"))}
    found = {name: private_names_in(tree) - names_defined_in(tree) for name, tree in trees.items()}
    assert {name: names for name, names in found.items() if names} == {"serving.server": {"_exit"}}


@pytest.mark.parametrize("code", ["stock._f()", "from megatron import _f", "getattr(stock, '_f')"])
def test_a_private_name_is_found_in_any_form(code):
    assert private_names_in(ast.parse(code)) == {"_f"}
