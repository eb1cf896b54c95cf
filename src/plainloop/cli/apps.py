"""Finding the agent in an APP: file.py, file.py:name or module:name."""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from plainloop._util.redaction import describe
from plainloop.agent import Agent
from plainloop.errors import PlainloopError, SetupError
from plainloop.journal import open_journal
from plainloop.models.model import Model
from plainloop.runs.config import members_of

T = TypeVar("T")

_APP = re.compile(
    r"(?P<file>.+\.py)(?::(?P<name>\w+))?|(?P<module>[\w.]+):(?P<attribute>\w+)", re.I
)


def load(app: str | None, store: str | None = None, model: str | None = None) -> Agent:
    """Load the app's agent, with the command line's store and model in place of its own."""
    with _default_store(store):
        agent = _find(app) if app else Agent()
    if store:
        agent.journal = open_journal(store)
    if model:
        agent.model = Model(model)
    return agent


def load_all(app: str, store: str | None) -> list[Agent]:
    """Load every agent in the app, unless it names one."""
    parts = _APP.fullmatch(app)
    if not parts or parts["name"] or parts["attribute"]:
        return [load(app, store)]
    with _default_store(store):
        values = vars(_import(parts["file"], None)).values()
    agents = list(dict.fromkeys(value for value in values if isinstance(value, Agent)))
    if store:
        for agent in agents:
            agent.journal = open_journal(store)
    return agents or [load(app)]  # which says that there is none


@contextlib.contextmanager
def _default_store(store: str | None) -> Iterator[None]:
    """Keep the app's `Memory()` with its runs, where `plainloop delete` looks for it."""
    if not store:
        yield
        return
    before, os.environ["PLAINLOOP_STORE"] = os.environ.get("PLAINLOOP_STORE", ""), store
    try:
        yield
    finally:
        os.environ["PLAINLOOP_STORE"] = before  # a URL's password is not for the tools' programs


def _find(app: str) -> Agent:
    if not (parts := _APP.fullmatch(app)):
        raise SetupError(f"{app!r} is not an app: write file.py, file.py:name or module:name.")
    module, name = _import(parts["file"], parts["module"]), parts["name"] or parts["attribute"]
    agents = {key: value for key, value in vars(module).items() if isinstance(value, Agent)}
    if name in agents or (not name and "agent" in agents):
        return agents[name or "agent"]
    if not name:  # the one that the others work for
        members = [member for each in agents.values() for member in members_of(each.fixed_toolset)]
        agents = {key: each for key, each in agents.items() if each not in members}
    if not agents:
        raise SetupError(f"{app} has no agent: add a line such as agent = Agent(tools=[...]).")
    if name or len(set(agents.values())) > 1:
        source = parts["file"] or parts["module"]
        raise SetupError(f"Name the agent to use, as in {source}:NAME, from: {', '.join(agents)}.")
    return next(iter(agents.values()))


def find_instance(source: str, kind: type[T]) -> T:
    """Find the one value of this type in file.py, or the one that file.py:name names."""
    if not (parts := _APP.fullmatch(source)):
        raise SetupError(f"{source!r} names no code: write file.py, file.py:name or module:name.")
    values = vars(_import(parts["file"], parts["module"]))
    name = parts["name"] or parts["attribute"]
    found = [v for key, v in values.items() if isinstance(v, kind) and name in (None, key)]
    if len(found) != 1:
        problem = f"{source} has {len(found) or 'no'} {kind.__name__}s"
        raise SetupError(f"{problem}: define one, or name it as in file.py:name.")
    return found[0]


def _import(file: str | None, module: str | None) -> ModuleType:
    if file and not os.path.isfile(file):
        raise SetupError(f"There is no file {file}: check the path of the app.")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is for the answer
            if file:
                return _import_file(Path(file).resolve())
            sys.path.insert(0, os.getcwd())
            return importlib.import_module(str(module))
    except PlainloopError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if file and f.filename == str(Path(file).resolve())]
        where = f" at line {own[-1].lineno}" if own else ""
        raise SetupError(
            f"Fix {file or module}, which fails{where} with {describe(error)}"
        ) from None


def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    name = f"{path.stem}_app" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not (spec and spec.loader):
        raise SetupError(f"Give {path.name} the ending .py, in lower case.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
