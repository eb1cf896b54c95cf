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
from plainloop.events import CallFinished, Event, Goal, Replied, TextDelta
from plainloop.journal import Journal, RunRecord
from plainloop.messages import Call, Media, Message, ModelInfo, Rate, Reply, Request, Usage
from plainloop.models.model import Model
from plainloop.prompt import Instructions
from plainloop.protocols import ChatModel
from plainloop.runs.result import Action, Pending, Result
from plainloop.tools.tool import Context, Tool, tool

if TYPE_CHECKING:
    from plainloop.extensions.flows import Flow, Node
    from plainloop.mcp import MCP
    from plainloop.memory import Fact, Memory

# Imported on first use, so that a program pays only for the parts that it has.
_LAZY = {
    "MCP": "mcp",
    "Flow": "extensions.flows",
    "Node": "extensions.flows",
    "Fact": "memory",
    "Memory": "memory",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'plainloop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"plainloop.{_LAZY[name]}"), name)


__all__ = [
    "MCP",
    "Action",
    "Agent",
    "Call",
    "CallFinished",
    "ChatModel",
    "Context",
    "Event",
    "Fact",
    "Flow",
    "Goal",
    "Instructions",
    "Journal",
    "Media",
    "Memory",
    "Message",
    "Model",
    "ModelError",
    "ModelInfo",
    "Node",
    "Pending",
    "PlainloopError",
    "Rate",
    "Replied",
    "Reply",
    "Request",
    "Result",
    "RunBusy",
    "RunRecord",
    "SetupError",
    "Stop",
    "StoreError",
    "TextDelta",
    "Tool",
    "ToolError",
    "Transient",
    "UnknownRun",
    "Usage",
    "tool",
]
