"""The loop stays on its screen."""

import ast
from pathlib import Path

import plainloop

PACKAGE = Path(plainloop.__file__).parent


def test_the_loop_fits_on_a_screen():
    tree = ast.parse((PACKAGE / "loop.py").read_bytes())
    [main] = [node for node in tree.body if getattr(node, "name", "") == "loop"]
    assert main.end_lineno - main.lineno < 60
