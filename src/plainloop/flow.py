"""`Flow`: a fixed graph on the same loop. Where an agent asks a model, a flow asks its graph."""

from typing import Any

from plainloop.agent import Agent, Output
from plainloop.errors import SetupError
from plainloop.extensions.flows.graph import Graph, Node
from plainloop.extensions.flows.routing import Router
from plainloop.protocols import ChatModel
from plainloop.tools.context import Deps


class Flow(Agent[Deps, Output]):
    """It starts at the first node, and its answer is the result of the node where it ends.

    It takes an agent's options, except for instructions, tools, memory, plan and parallel.
    `model` fills in tools' arguments, chooses edges, and serves the agents that have none.
    """

    default_name = "flow"

    def __init__(self, *nodes: Node, model: str | ChatModel | None = None, **options: Any) -> None:
        if own := options.keys() & {"instructions", "tools", "memory", "plan", "parallel"}:
            raise SetupError(
                f"A flow takes no {own.pop()}=: give that to an agent among its nodes."
            )
        self.graph = Graph(nodes)
        extensions = [*options.pop("extensions", ()), Router(self.graph)]
        super().__init__(model, extensions=extensions, **options)
        self.needs_model = False

    def mermaid(self) -> str:
        return self.graph.mermaid()
