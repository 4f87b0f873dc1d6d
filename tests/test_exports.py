"""The names that `retinue` exports."""

import ast
from importlib import import_module
from pathlib import Path

import retinue


def test_a_type_checker_and_a_program_see_the_same_names():
    nodes = ast.walk(ast.parse(Path(retinue.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    checked = {
        alias.name: getattr(import_module(node.module), alias.name)
        for node in imports
        for alias in node.names
        if alias.asname
    }
    assert checked == {name: getattr(retinue, name) for name in retinue.__all__}
    assert {"Model", "ModelRequest", "Reply", "Tool", "Toolset"} <= checked.keys()
