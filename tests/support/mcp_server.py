"""An MCP server on the official SDK: over stdio, or over HTTP on the port in its arguments."""

import asyncio
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer(
    "shop", instructions="Amounts are in cents.\n\nRed lines: none", log_level="CRITICAL"
)


@server.tool(annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))
def pid() -> int:
    return os.getpid()


@server.tool()
def refund(order_id: str, then_die: bool = False) -> str:
    """Refund an order."""
    with Path("refunds").open("a", encoding="utf-8") as file:
        file.write(order_id)
    if then_die:
        os._exit(1)
    return f"已退款 {order_id}"


@server.tool()
def fail() -> str:
    raise ToolError("No such order.")


@server.tool()
def screenshot() -> Image:
    return Image(data=b"\x89PNG" * 500_000, format="png")


@server.tool()
async def wait(seconds: float) -> str:
    Path("waiting").touch()
    await asyncio.sleep(seconds)
    return "waited"


@server.tool()
async def export(context: Context) -> str:
    await context.report_progress(1, 2, "正在导出")
    await asyncio.sleep(0.2)
    return "exported"


@server.tool()
def authorization(context: Context) -> str:
    return context.request_context.request.headers["Authorization"]


@server.tool()
async def grow(context: Context) -> list[int]:
    server.add_tool(lambda: "new", name="late")
    await context.session.send_tool_list_changed()
    return [1, 2]


if len(sys.argv) == 1:
    server.run()
else:
    server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]))
