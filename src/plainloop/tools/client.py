"""Tools that the user's own client carries out, such as a front end that shows a map.

They come with the request and are stored with the run, so any process can go on with it.
"""

from collections.abc import Iterable
from typing import Any

from plainloop._util.text import encodable
from plainloop.errors import SetupError
from plainloop.messages import Json, ToolSpec, as_json, safe_name
from plainloop.tools.context import Wait
from plainloop.tools.tool import Tool

MAX_CLIENT_TOOLS = 64
MAX_CLIENT_TOOLS_BYTES = 100_000


class ClientTool(Tool):
    """A call of it waits for the user's client, and changes nothing here."""

    read_only = True
    untrusted = True

    description = ""
    schema: Json = {}

    def __init__(self, spec: ToolSpec) -> None:
        super().__init__(spec.name, spec.description, spec.schema, _wait_for_client)
        self.description = spec.description
        self.schema = spec.schema

    def validate(self, arguments: Json) -> dict[str, Any]:
        """Check only the required names, since a client's patterns could keep the server busy."""
        if missing := [name for name in self.schema.get("required", ()) if name not in arguments]:
            raise ValueError(f"Invalid arguments for {self.name}: {missing[0]} is missing.")
        return {}  # the client reads them from the call


async def _wait_for_client() -> Wait:
    return Wait(for_user=True)


def read_client_tools(given: Iterable[ToolSpec]) -> tuple[ToolSpec, ...]:
    """Check a client's tools, or raise SetupError."""
    specs = tuple(given)
    if len(specs) > MAX_CLIENT_TOOLS:
        raise SetupError(f"Send at most {MAX_CLIENT_TOOLS} tools with a request.")
    if len({spec.name for spec in specs}) < len(specs):
        raise SetupError("Two of the request's tools have the same name: rename one.")
    for spec in specs:
        _check(spec)
    sent = [(spec.name, encodable(spec.description), spec.schema) for spec in specs]
    as_json(sent, "The list of tools", MAX_CLIENT_TOOLS_BYTES)
    return specs


def _check(spec: ToolSpec) -> None:
    if spec.name != safe_name(spec.name):
        raise SetupError("Name each tool with 1 to 64 of the characters A-Z, a-z, 0-9, _ and -.")
    match spec.schema:
        case {"type": "object", **rest} if isinstance(rest.get("properties", {}), dict):
            required = rest.get("required", [])
            if isinstance(required, list) and all(isinstance(name, str) for name in required):
                return
    raise SetupError(f"The parameters of {spec.name} must be the JSON Schema of an object.")
