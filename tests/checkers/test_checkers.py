"""mypy and pyright, run once each, on a user's program and on the Python in the manual.

A snippet needs no preparation. It may use any name of `plainloop` without importing it, and may
`await` or `return` at its top. A name that it does not define has its type in ASSUMED, or Any.
Fence an excerpt that is not meant to stand alone as `text`.
"""

import builtins
import json
import os
import re
import subprocess
import symtable
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import pytest

import plainloop

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
PAGES.remove(ROOT / "docs/loop.md")  # excerpts, which test_docs.py finds in the source
USERS_CODE = Path(__file__).with_name("users_code.py")
SOURCE = str(Path(plainloop.__file__).parents[1])
ASSUMED = {"agent": "Agent", "result": "Result", "run_id": "str"}
SLOW_TO_READ = "aiohttp anthropic fastapi gguf huggingface_hub mcp numpy onnx openai qdrant_client"
FENCE = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def undefined_names(code):
    top = symtable.symtable(code, "snippet", "exec")
    defined, used, tables = set(dir(builtins)) | {"__file__"}, set(), [top]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is top and (symbol.is_assigned() or symbol.is_imported()):
                defined.add(symbol.get_name())
            elif symbol.is_global():
                used.add(symbol.get_name())
    return sorted(used - defined)


def as_module(code):
    """Put two lines before a snippet: the names that it assumes, and a function if need be."""
    declarations = ["import typing as _typing, plainloop as _plainloop"]
    for name in undefined_names(code):
        if name in plainloop.__all__:
            declarations.append(f"from plainloop import {name}")
        else:
            kind = ASSUMED.get(name, "_typing.Any")
            kind = f"_plainloop.{kind}" if kind in plainloop.__all__ else kind
            declarations.append(f"{name}: {kind} = _typing.cast(_typing.Any, None)")
    try:
        compile(code, "snippet", "exec")
        code = "\n" + code
    except SyntaxError:  # it parses, so it is the body of a function
        code = "async def _snippet() -> _typing.Any:\n" + textwrap.indent(code, "    ")
        compile(code, "snippet", "exec")
    return f"{'; '.join(declarations)}\n{code}"


def run_mypy(folder):
    options = ["--output=json", "--follow-imports=silent", "--check-untyped-defs"]
    options += ["--allow-redefinition", "--disable-error-code=empty-body"]
    options += ["--cache-dir", str(ROOT / ".mypy_cache" / "users")]
    settings = f"[mypy]\nmypy_path = {SOURCE}\nignore_missing_imports = True\n"
    skipped = ",".join(f"{name}.*" for name in SLOW_TO_READ.split())
    settings += f"[mypy-{skipped}]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    (folder / "mypy.ini").write_text(settings, encoding="utf-8")
    done = run(folder, "mypy", *options, ".")
    for error in map(json.loads, filter(None, done.stdout.splitlines())):
        if error["severity"] == "error":
            yield error["file"], error["line"], error["message"]


def run_pyright(folder):
    settings = {"extraPaths": [SOURCE], "reportMissingImports": "none"}
    settings |= {"reportPossiblyUnboundVariable": "none"}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings), encoding="utf-8")
    done = run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable)
    for error in json.loads(done.stdout)["generalDiagnostics"]:
        if error["severity"] == "error":
            yield error["file"], error["range"]["start"]["line"] + 1, error["message"]


def run(folder, module, *arguments):
    pytest.importorskip(module)
    # Or pyright's launcher would ask a registry for its latest version.
    env = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done


@pytest.fixture(scope="module", params=[run_mypy, run_pyright], ids=["mypy", "pyright"])
def errors(request, tmp_path_factory):
    """Give a checker's errors as pairs of a line and a message, by the file that holds the code."""
    folder, found = tmp_path_factory.mktemp("types"), defaultdict(list)
    (folder / USERS_CODE.name).write_bytes(USERS_CODE.read_bytes())
    origins = {USERS_CODE.name: (USERS_CODE, 0)}
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for match in FENCE.finditer(text):
            fence = text.count("\n", 0, match.start()) + 1
            name = f"snippet_{len(origins)}.py"
            origins[name] = page, fence - 2
            try:
                module = as_module(textwrap.dedent(match[2]))
            except SyntaxError as error:
                found[page].append((fence + error.lineno, f"It is not Python: {error.msg}"))
            else:
                (folder / name).write_text(module, encoding="utf-8")
    assert len(origins) > 20
    for file, line, message in request.param(folder):
        origin, offset = origins[Path(file).name]
        found[origin].append((line + offset, message))
    return found


def test_a_users_program_has_just_the_errors_that_it_should(errors):
    lines = USERS_CODE.read_text(encoding="utf-8").splitlines()
    wrong = {number for number, line in enumerate(lines, 1) if line.endswith("# wrong")}
    unexpected = [f"{line}: {text}" for line, text in errors[USERS_CODE] if line not in wrong]
    assert not unexpected, "\n".join(unexpected)
    assert {line for line, _ in errors[USERS_CODE]} == wrong


def test_the_python_in_the_manual_passes(errors):
    report = [
        f"{page.relative_to(ROOT)}:{line}: {message}"
        for page in PAGES
        for line, message in errors[page]
    ]
    if report:
        pytest.fail("\n".join(report), pytrace=False)
