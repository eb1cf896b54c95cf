"""plainloop runs LLM agents. To see how, read events.py, state.py and loop.py."""

import importlib
from typing import TYPE_CHECKING, Any

from plainloop.agent import Agent
from plainloop.errors import (
    ModelError,
    PlainloopError,
    RunBusy,
    SetupError,
    Stop,
    StoreError,
    ToolError,
    Transient,
    UnknownRun,
)
from plainloop.events import (
    Aside,
    CallFinished,
    Event,
    Goal,
    Progress,
    ReasoningDelta,
    Replied,
    TextDelta,
)
from plainloop.execute import ManagedTool
from plainloop.extensions.asides import ask_aside, ask_beside
from plainloop.extensions.quota import Quota
from plainloop.messages import Call, Media, Message, ModelInfo, Rate, Reply, Request, Usage
from plainloop.models.model import Model
from plainloop.prompt import Instructions
from plainloop.protocols import ChatModel, Journal, Pending, RunRecord
from plainloop.run import Extension, Run
from plainloop.runs.handoff import Handoff
from plainloop.runs.result import Action, Result
from plainloop.tools.context import Approval, Context, Wait
from plainloop.tools.tool import Tool, tool

if TYPE_CHECKING:
    from plainloop.extensions.code_mode import CodeMode
    from plainloop.extensions.flows.graph import Node
    from plainloop.extensions.skills import Skills
    from plainloop.extensions.tool_search import ToolSearch
    from plainloop.flow import Flow
    from plainloop.mcp import MCP
    from plainloop.memory import Fact, Memory

# Imported on first use, so that a program pays only for the parts that it has.
_LAZY = {
    "MCP": "mcp",
    "Flow": "flow",
    "Node": "extensions.flows.graph",
    "Fact": "memory",
    "Memory": "memory",
    "CodeMode": "extensions.code_mode",
    "Skills": "extensions.skills",
    "ToolSearch": "extensions.tool_search",
}


if not TYPE_CHECKING:  # or a checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'plainloop' has no attribute {name!r}")
        return getattr(importlib.import_module(f"plainloop.{_LAZY[name]}"), name)


__all__ = [
    "MCP",
    "Action",
    "Agent",
    "Approval",
    "Aside",
    "Call",
    "CallFinished",
    "ChatModel",
    "CodeMode",
    "Context",
    "Event",
    "Extension",
    "Fact",
    "Flow",
    "Goal",
    "Handoff",
    "Instructions",
    "Journal",
    "ManagedTool",
    "Media",
    "Memory",
    "Message",
    "Model",
    "ModelError",
    "ModelInfo",
    "Node",
    "Pending",
    "PlainloopError",
    "Progress",
    "Quota",
    "Rate",
    "ReasoningDelta",
    "Replied",
    "Reply",
    "Request",
    "Result",
    "Run",
    "RunBusy",
    "RunRecord",
    "SetupError",
    "Skills",
    "Stop",
    "StoreError",
    "TextDelta",
    "Tool",
    "ToolError",
    "ToolSearch",
    "Transient",
    "UnknownRun",
    "Usage",
    "Wait",
    "ask_aside",
    "ask_beside",
    "tool",
]
