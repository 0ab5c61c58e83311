"""Imports run one way, from the scripts down through the package's folders."""

import ast
import graphlib

from helpers import ROOT

LEVELS = [
    ["train"],
    ["global_utils", "utils"],
    ["imtrain"],
    ["imtrain.options"],
    ["imtrain.training"],
    ["imtrain.results"],
    ["imtrain.models"],
    ["imtrain.data.sources"],
    ["imtrain.data.pipeline"],
    ["imtrain.cluster"],
    ["imtrain.system"],
]
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for file in [*ROOT.glob("*.py"), *ROOT.glob("imtrain/**/*.py")]
}


def level(module):
    return max(n for n, names in enumerate(LEVELS) for name in names if f"{module}.".startswith(f"{name}."))


def imports(module):
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found & FILES.keys()


def test_no_module_imports_a_higher_one_and_there_is_no_circle():
    graph = {module: imports(module) for module in FILES}
    assert "imtrain.training.objective" in graph["train"]
    assert [(module, other) for module in graph for other in graph[module] if level(other) < level(module)] == []
    graphlib.TopologicalSorter(graph).prepare()
