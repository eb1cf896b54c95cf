"""The loop stays on its screen, imports run one way, and a run passes through few files."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest
from provider import call

import plainloop

PACKAGE = Path(plainloop.__file__).parent
MODULES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imports(module):
    """Yield the modules that one imports anywhere, also in a function or only for types."""
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                if name in MODULES or node.module in MODULES:
                    yield name if name in MODULES else node.module


GRAPH = {module: set(imports(module)) for module in MODULES}


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_no_files_or_folders_import_each_other(depth):
    def part_of(module):
        return ".".join(module.split(".")[:depth])

    parts = {part_of(module): set() for module in MODULES}
    for module, imported in GRAPH.items():
        parts[part_of(module)] |= set(map(part_of, imported)) - {part_of(module)}
    assert sum(map(len, parts.values())) > 100
    assert len(list(graphlib.TopologicalSorter(parts).static_order())) == len(parts)


def test_the_loop_knows_no_provider_no_store_and_no_feature():
    reached = ["plainloop.loop"]
    for module in reached:
        reached += GRAPH[module] - set(reached)
    folders = {name.split(".")[1] for name in reached if MODULES[name].parent != PACKAGE}
    assert folders == {"_util", "tools"}


def test_the_loop_fits_on_a_screen():
    tree = ast.parse(MODULES["plainloop.loop"].read_bytes())
    [main] = [node for node in tree.body if getattr(node, "name", "") == "loop"]
    assert main.end_lineno - main.lineno < 60


ONE_RUN = """
import inspect, sys, threading
from plainloop import Agent, Model, tool

files = set()
def note(frame, event, _):
    if event == "call" and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        files.add(frame.f_code.co_filename)

@tool(read_only=True)
def lookup(order_id: str) -> str:
    return "shipped"

threading.setprofile(note)
sys.setprofile(note)
assert Agent(Model("m", base_url=sys.argv[1], price=(1, 1)), tools=[lookup]).run("Go").actions
print(*files, sep="\\n")
"""


def test_one_run_with_one_call_passes_through_few_files(provider):
    provider.say(call("lookup", order_id="A"), "Done.")
    printed = subprocess.check_output([sys.executable, "-c", ONE_RUN, provider.url], text=True)
    ours = sorted(line for line in printed.splitlines() if line.startswith(str(PACKAGE)))
    assert 20 < len(ours) <= 35, ours
