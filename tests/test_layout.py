"""The loop stays on its screen, and imports run one way: from the doors to the core."""

import ast
import graphlib
from pathlib import Path

import plainloop

PACKAGE = Path(plainloop.__file__).parent

# A module may import from its own layer and those before it. The longest matching name counts.
LAYERS = {
    "values": "errors messages events protocol text redaction calls tools.repair "
    "threads background",
    "state": "state conversation repeats writes context compaction history summary",
    "tools": "tools output",
    "seams": "models journal memory mcp toolbox testing",
    "loop": "loop run gate replies budget kit feed effects extension tools.builtin tools.execute",
    "runs": "runs result trace",
    "agents": "agent teams planning remembering flows __init__",
    "doors": "cli web worker evals otel starter __main__",
}
LAYER_OF = {name: n for n, names in enumerate(LAYERS.values()) for name in names.split()}
MODULES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def layer(module):
    return LAYER_OF.get(module, LAYER_OF[module.partition(".")[0]])


def imports(node, *, late=True):
    """Of plainloop's modules, at run time; if `late`, also those made inside a function."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ImportFrom) and child.module.startswith("plainloop"):
            source = child.module.removeprefix("plainloop").lstrip(".")
            for alias in child.names:
                name = f"{source}.{alias.name}".lstrip(".")
                yield name if name in MODULES else source or "__init__"
        elif isinstance(child, ast.If) and "TYPE_CHECKING" in ast.unparse(child.test):
            continue
        elif late or not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from imports(child, late=late)


def parse(module):
    return ast.parse(MODULES[module].read_bytes())


def test_no_module_imports_from_a_later_layer():
    edges = [(module, other) for module in MODULES for other in imports(parse(module))]
    assert len(edges) > 500
    assert [(module, other) for module, other in edges if layer(other) > layer(module)] == []


def test_no_imports_form_a_cycle():
    graph = {module: set(imports(parse(module), late=False)) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_loop_knows_no_provider_and_no_database():
    core = [module for module in MODULES if layer(module) in (0, 1, 4)]
    used = {other for module in core for other in imports(parse(module))}
    assert {name for name in used if layer(name) == 3} == {"journal"}  # the protocol alone


def test_the_loop_fits_on_a_screen():
    [main] = [node for node in parse("loop").body if getattr(node, "name", "") == "loop"]
    assert main.end_lineno - main.lineno < 60
    assert len(MODULES["loop"].read_bytes().splitlines()) <= 190
