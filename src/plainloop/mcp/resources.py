"""A server's resources, as one tool that lists and reads them."""

import re
from typing import Any

from mcp import Client, MCPError, types

MAX_LISTED = 1000  # resources, and as many templates

_SCHEMA = {
    "type": "object",
    "properties": {
        "uri": {"type": "string", "description": "A listed URI, or a template filled in."}
    },
    "additionalProperties": False,
}


async def resource_reader(client: Client) -> types.Tool | None:
    """Describe the tool, unless the server has no resources. Many announce them regardless."""
    try:
        if not (client.server_capabilities.resources and await _list(client, limit=1)):
            return None
    except (MCPError, ValueError):  # its tools are still of use
        return None
    # The server's name keeps apart the tools of two MCP objects.
    words = re.findall(r"\w+", client.server_info.name[:40] if client.server_info else "")
    return types.Tool(
        name="_".join(["read_resource", *words]),
        description="Read one of this server's resources, such as a file. With no uri, list them.",
        input_schema=_SCHEMA,
    )


async def read_resource(
    client: Client, uri: str, responses: dict[str, Any], request_state: str | None
) -> types.CallToolResult | types.InputRequiredResult:
    if not uri:
        text = "\n".join(await _list(client, limit=MAX_LISTED)) or "There are no resources."
        return types.CallToolResult(content=[types.TextContent(text=text)])
    result = await client.session.read_resource(
        uri,
        input_responses=responses or None,
        request_state=request_state,
        allow_input_required=True,
    )
    if isinstance(result, types.InputRequiredResult):
        return result
    return types.CallToolResult(
        content=[types.EmbeddedResource(resource=each) for each in result.contents]
    )


async def _list(client: Client, *, limit: int) -> list[str]:
    resources = await _pages(client.list_resources, "resources", limit)
    templates = await _pages(client.list_resource_templates, "resource_templates", limit)
    lines = [_line(each.uri, each) for each in resources[:limit]]
    lines += [_line(each.uri_template, each) for each in templates[:limit]]
    if max(len(resources), len(templates)) >= limit:
        lines.append(f"[At most {limit} are listed.]")
    return lines


async def _pages(list_page: Any, field: str, limit: int) -> list[Any]:
    found: list[Any] = []
    cursor, seen = None, set[str | None]()
    try:
        while cursor not in seen and max(len(found), len(seen)) < limit:
            seen.add(cursor)
            page = await list_page(cursor=cursor)
            found += getattr(page, field)
            cursor = page.next_cursor or None
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
    return found


def _line(uri: str, resource: types.Resource | types.ResourceTemplate) -> str:
    line = f"{resource.title or resource.name}: {uri}"
    return f"{line} ({resource.description})" if resource.description else line
