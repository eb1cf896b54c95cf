"""The agent as one tool: its arguments, and its result."""

import re
from typing import Annotated

import msgspec
from mcp import types
from msgspec import Meta

from plainloop.agent import Agent
from plainloop.errors import SetupError
from plainloop.messages import Json
from plainloop.service import forms


class Arguments(msgspec.Struct, forbid_unknown_fields=True):
    goal: Annotated[str, Meta(description="What the agent should do, or the user's message.")]
    thread: Annotated[
        str, Meta(description="A name for the conversation. Calls with the same name continue it.")
    ] = ""
    run_id: Annotated[
        str,
        Meta(description="Only to ask how an earlier call stands. Nothing new is then started."),
    ] = ""
    answer: Annotated[
        str, Meta(description="Only with run_id: the user's answer to that run's question.")
    ] = ""


def describe_tool(agent: Agent) -> types.Tool:
    return types.Tool(
        name=re.sub(r"[^A-Za-z0-9_.-]", "_", agent.name)[:64] if agent.name.isascii() else "agent",
        title=agent.name,
        description=agent.description or f"Ask the agent {agent.name} to do something.",
        input_schema=msgspec.json.schema(Arguments)["$defs"]["Arguments"],
        output_schema=_output_schema(agent),
    )


def read_arguments(given: Json | None, max_bytes: int) -> Arguments:
    present = {name: value for name, value in (given or {}).items() if value is not None}
    try:
        arguments = msgspec.convert(present, Arguments)
    except msgspec.ValidationError as error:
        raise SetupError(f"Correct the arguments: {error}.") from None
    if len(msgspec.json.encode(arguments)) > max_bytes:
        raise SetupError(f"The request is too large: send at most {max_bytes:,} bytes.")
    if arguments.answer and not arguments.run_id:
        raise SetupError("An answer needs the run_id of the run that asked.")
    return arguments


def tool_result(agent: Agent, view: Json) -> types.CallToolResult:
    """Give only what is safe for a customer, also to staff: a model is going to read it."""
    content = {
        "run_id": view["id"],
        "outcome": view["outcome"],
        "text": view["text"],
        "answer": view["answer"] if _fits_output(agent, view) else None,
    }
    if view["outcome"] in ("pending", "running"):
        content["text"] += f"\n\n{_way_to_go_on(view)}"
    return types.CallToolResult(
        content=[types.TextContent(text=content["text"])],
        structured_content=content,
        is_error=view["outcome"] == "escalated",
    )


def refusal(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def _way_to_go_on(view: Json) -> str:
    again = f'call this tool again with the same goal and run_id="{view["id"]}"'
    if any(item["kind"] == "question" for item in forms.items_for_user(view)):
        return f"Ask the user, and {again}, with their words as answer."
    return f"To learn how it stands, {again}. Without run_id, it would start anew."


def _fits_output(agent: Agent, view: Json) -> bool:
    """Tell whether the answer is of the listed type. After a hand-off it may be of another."""
    if not agent.output:
        return isinstance(view["answer"], str)
    try:
        agent.output.parse(view["text"])
    except ValueError:
        return False
    return True


def _output_schema(agent: Agent) -> Json:
    answer = dict(agent.output.schema) if agent.output else {"type": "string"}
    # References start from the top of the whole schema.
    definitions = {name: answer.pop(name) for name in ("$defs", "definitions") if name in answer}
    properties = {
        "run_id": {"type": "string"},
        "outcome": {"enum": ["done", "pending", "escalated", "running"]},
        "text": {"type": "string", "description": "The answer, a question or a notice."},
        "answer": {"anyOf": [answer, {"type": "null"}], "description": "Null until it is done."},
    }
    return {"type": "object", "properties": properties, "required": [*properties], **definitions}
