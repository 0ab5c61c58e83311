"""Imports run one way, from the scripts down through the package's folders."""

import ast
import graphlib
import re
from collections import Counter

from helpers import ROOT

LEVELS = [
    ["train"],
    ["global_utils", "utils"],
    ["imtrain"],
    ["imtrain.config"],
    ["imtrain.training"],
    ["imtrain.results"],
    ["imtrain.tasks"],
    ["imtrain.models"],
    ["imtrain.data", "imtrain.migrations"],
    ["imtrain.losses", "imtrain.metrics"],
    ["imtrain.distributed"],
    ["imtrain.system", "imtrain.config.options"],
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
    assert "imtrain.training.amp" in graph["train"]
    assert [(module, other) for module in graph for other in graph[module] if level(other) < level(module)] == []
    graphlib.TopologicalSorter(graph).prepare()


def test_exceptions_end_in_error_and_class_names_are_unique():
    classes = [
        node
        for file in FILES.values()
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]
    assert [name for name, count in Counter(node.name for node in classes).items() if count > 1] == []
    exceptions = [node.name for node in classes if re.search("Error|Exception", " ".join(map(ast.unparse, node.bases)))]
    # imtrain.Stopped is no error. It is the counterpart of KeyboardInterrupt for SIGTERM.
    assert [name for name in exceptions if not name.endswith("Error")] == ["Stopped"]
