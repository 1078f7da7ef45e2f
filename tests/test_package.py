"""The package's shape: what it offers, which way its imports point, and where its patches are."""

import ast
import collections
import graphlib

import pytest

import nla_megatron
from nla_megatron.cli import COMMANDS, main
from tests.launch import ROOT, python

PACKAGE = ROOT / "nla_megatron"
LAYERS = """__init__ errors console injection sampling kernels data prompts compat runtime models
flags weights generation roles training rl serving plugin workflows explorer verify cli
__main__""".split()
"""The table in docs/architecture.md. Each may import itself and those before it."""

SETTINGS = {"args", "config", "model_config", "params", "spec", "layer", "parts", "attention"}
"""The names of Megatron's flags, configs and layer specs, which are there to be filled in."""

OTHERS = {"self", "sys", "g", "response", "injection", "datasets", "tokenizer"}
"""Our own objects, Python's, Quart's and transformers'."""

PATCHING = {"setattr", "delattr", "wrap", "skip", "overriding", "patch"}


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


def patches_in(tree):
    """Return the source of each change to an attribute that is neither `self`'s nor a setting's."""
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).startswith(("torch", "megatron"))
    }

    def root(node):
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
        return getattr(node, "id", None)

    def is_ours(owner):
        name = root(owner)
        direct = isinstance(owner, ast.Name)
        return name not in imported and (name in SETTINGS or (direct and name in OTHERS))

    def is_vars(node):
        return isinstance(node, ast.Call) and root(node) == "vars" and not is_ours(node.args[0])

    def is_patch(node):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                return not is_ours(node.value)
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                return is_vars(node.value) or root(node) in imported
            case ast.Call(func=ast.Attribute(attr="update" | "setdefault", value=ast.Call() as of)):
                return is_vars(of)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[owner, *_]):
                return name in PATCHING and not is_ours(owner)
        return False

    return [ast.unparse(node) for node in ast.walk(tree) if is_patch(node)]


def test_importing_the_package_loads_neither_torch_nor_megatron():
    code = "import sys, nla_megatron; print(*sys.modules)"
    loaded = python("-c", code, cold=True).stdout.split()
    assert "nla_megatron" in loaded
    assert not {"torch", "megatron"} & set(loaded)


def test_importing_a_role_loads_no_megatron():
    code = "import sys; from nla_megatron import Extractor, Reconstructor, Verbalizer"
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
    found = {name: patches_in(tree) for name, tree in modules().items()}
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
    ],
)
def test_a_patch_is_found_in_any_form(code):
    assert len(patches_in(ast.parse(code))) == 1


def test_no_two_files_share_a_name():
    stems = collections.Counter(file.stem for file in PACKAGE.rglob("[!_]*.py"))
    assert [stem for stem in stems if stems[stem] > 1 or f"{stem}s" in stems] == []
