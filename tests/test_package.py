import ast

import pytest

import nla_megatron
from nla_megatron.cli import COMMANDS, main
from tests.launch import ROOT, python

LAYERS = "injection sampling formats compat models runtime training serving workflows cli".split()


def test_importing_the_package_loads_neither_torch_nor_megatron():
    loaded = python("-c", "import sys, nla_megatron; print(*sys.modules)").stdout.split()
    assert "nla_megatron" in loaded
    assert not {"torch", "megatron"} & set(loaded)


@pytest.mark.parametrize("name", nla_megatron.__all__)
def test_each_public_name_exists_and_is_documented(name):
    assert getattr(nla_megatron, name).__doc__


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in ("train", "verify")])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: nla-megatron {command}" in capsys.readouterr().out


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_up_the_architecture_table(layer):
    allowed = {"errors", "console", *LAYERS[: LAYERS.index(layer) + 1]}
    allowed -= {"training"} if layer == "serving" else set()
    allowed |= {"plugin"} if layer == "cli" else set()
    files = list((ROOT / "nla_megatron" / layer).rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nla_megatron."):
                assert node.module.split(".")[1] in allowed, f"{file} imports {node.module}"
