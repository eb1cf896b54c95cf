"""A flow's nodes and edges, checked when it is built."""

import graphlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from plainloop.errors import SetupError

MAX_NODES = 2000


class Node:
    """One stop in a flow.

    Args:
        name: An identifier.
        do: A plain function, whose parameters are named after `goal` and earlier nodes; a `@tool`,
            whose arguments the model fills in; an agent; or nothing, for a node that only chooses.
        then: The next node, or several to run as parallel branches. Branches join where they meet.
        choose: Edges of which one is taken. With descriptions, the model chooses. With tests of
            this node's result, the first that holds is taken, or else `then`.
        on_failure: Where to go if the node fails or is denied. Without it, the flow escalates.
        task: What to tell the model, besides the goal.
        max_visits: The bound on any cycle through this node.
        marks: For a function, as for `@tool`. Unmarked, it is taken for a write.
    """

    def __init__(
        self,
        name: str,
        do: Any = None,
        *,
        then: str | Sequence[str] = (),
        choose: Mapping[str, str | Callable[[Any], bool]] | None = None,
        on_failure: str | None = None,
        task: str = "",
        max_visits: int = 3,
        **marks: Any,
    ) -> None:
        self.name, self.do, self.on_failure, self.marks = name, do, on_failure, marks
        self.then = [then] if isinstance(then, str) else list(then)
        self.choose, self.task, self.max_visits = dict(choose or {}), task, max_visits
        self.model_chooses = any(isinstance(when, str) for when in self.choose.values())
        if not (isinstance(name, str) and name.isidentifier()) or name == "goal":
            raise SetupError(f'Name the node {name!r} with an identifier other than "goal".')
        if self.model_chooses and (self.then or any(map(callable, self.choose.values()))):
            raise SetupError(f"The model chooses at {name}, so describe every edge in choose=.")
        if do is None and not self.model_chooses:
            raise SetupError(
                f"Give the node {name} something to do, or edges for the model to choose."
            )

    @property
    def edges(self) -> list[str]:
        return [*self.choose, *self.then, *filter(None, [self.on_failure])]


class Graph:
    def __init__(self, nodes: Sequence[Node]) -> None:
        if not 0 < len(nodes) <= MAX_NODES or not all(isinstance(node, Node) for node in nodes):
            raise SetupError(
                f"A flow takes 1 to {MAX_NODES} nodes, as in Flow(Node(...), Node(...))."
            )
        self.start, self.nodes = nodes[0].name, dict[str, Node]()
        for node in nodes:
            if self.nodes.setdefault(node.name, node) is not node:
                raise SetupError(f"Two nodes are named {node.name}: rename one.")
        for node in nodes:
            if unknown := [edge for edge in node.edges if edge not in self.nodes]:
                raise SetupError(f"The node {node.name} leads to {unknown[0]!r}, which is no node.")
        sources = self._sources()
        if unreachable := [name for name in self.nodes if name not in sources]:
            raise SetupError(f"No path leads to the node {unreachable[0]}: link it, or remove it.")

        # A join waits for whatever is still upstream of it. A set of nodes is an integer's bits.
        self._bit = {name: 1 << index for index, name in enumerate(self.nodes)}
        self._upstream = dict.fromkeys(self.nodes, 0)
        for name in graphlib.TopologicalSorter(sources).static_order():
            for source in sources[name]:
                self._upstream[name] |= self._upstream[source] | self._bit[source]

    def held_back(self, reached: set[str]) -> set[str]:
        """Find the nodes among these that must wait for another of them."""
        bits = sum(self._bit[name] for name in reached)
        return {name for name in reached if self._upstream[name] & bits}

    def mermaid(self) -> str:
        ids = {name: f"n{index}" for index, name in enumerate(self.nodes)}
        lines = ["flowchart TD"]
        for name, node in self.nodes.items():
            lines.append(f'{ids[name]}{{"{name}"}}' if node.choose else f'{ids[name]}["{name}"]')
        for name, node in self.nodes.items():
            for edge, when in node.choose.items():
                text = when if isinstance(when, str) else "if"
                label = "".join(c if c.isalnum() or c in " ,." else f"#{ord(c)};" for c in text)
                lines.append(f'{ids[name]} -->|"{label}"| {ids[edge]}')
            lines += [f"{ids[name]} --> {ids[edge]}" for edge in node.then]
            if node.on_failure:
                lines.append(f"{ids[name]} -.->|failed| {ids[node.on_failure]}")
        return "\n    ".join(lines)

    def _sources(self) -> dict[str, list[str]]:
        """Map each reachable node to those that lead to it by an edge that closes no cycle."""
        sources: dict[str, list[str]] = {self.start: []}
        path = {self.start: iter(self.nodes[self.start].edges)}
        while path:
            name = next(reversed(path))
            if (edge := next(path[name], None)) is None:
                del path[name]
            elif edge not in sources:
                sources[edge], path[edge] = [name], iter(self.nodes[edge].edges)
            elif edge not in path:
                sources[edge].append(name)
        return sources
