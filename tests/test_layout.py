"""Imports flow one way."""

import ast
import graphlib

from tests.conftest import ROOT


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if (
            isinstance(node, ast.Import)
            or isinstance(node, ast.ImportFrom)
            and node.module == "ctta_eval"
        ):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.removeprefix("ctta_eval.")


GRAPH = {path.stem: set(imports(path)) for path in (ROOT / "ctta_eval").glob("*.py")}


def reach(module):
    return {module}.union(*(reach(other) for other in GRAPH.get(module, ())))


def test_there_is_no_import_circle_and_each_layer_keeps_to_itself():
    assert GRAPH.keys() <= set(graphlib.TopologicalSorter(GRAPH).static_order())
    assert not any("data" in others for others in GRAPH.values())
    assert not reach("runner") & {"cli", "report", "figures", "analysis"}
    assert not (reach("report") | reach("figures")) & {"torch", "runner", "cli"}
