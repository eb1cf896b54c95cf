"""The generic types at run time."""

import inspect
from dataclasses import dataclass
from typing import Optional

import pytest

from plainloop import Agent, Context, Flow, Result, tool
from plainloop.agent import AgentOptions
from plainloop.budget import Limits
from plainloop.testing import ScriptedModel, call


@dataclass
class Shop:
    name: str


@dataclass
class Ticket:
    title: str


@pytest.mark.parametrize(
    "annotation",
    [
        Context[Shop],
        Context[Shop] | None,
        Optional[Context[Shop]],  # noqa: UP045
        Context["OnlyForCheckers"],
        "Context[Shop]",
        "Context[OnlyForCheckers] | None",
    ],
)
def test_a_typed_context_reaches_a_tool_and_not_the_model(annotation):
    def whose(context):
        return context.deps.name

    def tools(context: Context[Shop]):
        return [tool(whose)]

    whose.__annotations__ = {"context": annotation}
    model = ScriptedModel([call("whose"), '{"title": "Done"}'])
    result = Agent[Shop, Ticket](model, tools=tools, output=Ticket).run("Go", deps=Shop("Lin's"))
    assert (result.answer, result.actions[0].result) == (Ticket("Done"), "Lin's")
    assert not tool(whose).has_parameters


def test_parameters_are_optional_and_leave_an_agent_known_by_its_own_file():
    assert Agent[Shop]().origin == Agent().origin == "test_generics.py"
    assert Result[Ticket].__origin__ is Result and Flow[Shop].__origin__ is Flow
    assert Context[Shop]("id", deps=Shop("a")).deps == Shop("a")


def test_checkers_know_every_keyword_of_an_agent():
    declared = AgentOptions.__annotations__.keys() - Limits.__annotations__.keys()
    others = {"model", "deps", "output", "budget"}
    assert inspect.signature(Agent).parameters.keys() - others == declared
