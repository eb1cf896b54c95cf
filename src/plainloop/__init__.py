"""plainloop runs LLM agents. To see how, read events.py, state.py and loop.py."""

from plainloop.agent import Agent
from plainloop.context import Instructions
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
from plainloop.messages import Call, Media, Message, ModelInfo, Rate, Usage
from plainloop.models.model import Model
from plainloop.protocol import ChatModel, Reply, Request
from plainloop.result import Action, Pending, Result
from plainloop.tools.tool import Context, Tool, tool

__all__ = [
    "Action",
    "Agent",
    "Call",
    "CallFinished",
    "ChatModel",
    "Context",
    "Event",
    "Goal",
    "Instructions",
    "Journal",
    "Media",
    "Message",
    "Model",
    "ModelError",
    "ModelInfo",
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
