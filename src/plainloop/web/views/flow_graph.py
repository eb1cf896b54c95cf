"""A flow's graph laid out from top to bottom, with the path that a run took through it."""

from collections import Counter, defaultdict
from typing import NamedTuple

from plainloop._util.text import measure
from plainloop.events import Routed
from plainloop.extensions.flows.graph import Graph
from plainloop.state import CallState, State

# In pixels.
HEIGHT = 32
ROW = 72
GAP = 20
LANE = 14
MARGIN = 16

Edge = tuple[str, str]


class Box(NamedTuple):
    name: str
    status: str  # done, failed, pending, running, stopped, or nothing if it was not reached
    visits: int
    x: float
    y: float
    width: float


class Arrow(NamedTuple):
    source: str
    target: str
    path: str  # for SVG
    taken: int
    on_failure: bool


class Drawing(NamedTuple):
    boxes: list[Box]
    arrows: list[Arrow]
    width: float
    height: float
    is_whole: bool  # without the app, only what the run reached is known


def draw_flow(state: State, graph: Graph | None) -> Drawing | None:
    turns = [event for event in state.events if isinstance(event, Routed)]
    if not turns:
        return None
    statuses, visits = _progress(state, turns)
    taken = Counter(edge for turn in turns for edge in turn.edges)
    nodes = graph.nodes if graph else {}
    names = list(dict.fromkeys([*nodes, *statuses, *(name for edge in taken for name in edge)]))
    declared = [(name, target) for name, node in nodes.items() for target in node.edges]
    edges = list(dict.fromkeys([*declared, *taken]))

    rows = _rows(names, edges)
    widths = {name: _width(name, visits[name]) for name in names}
    row_widths = [sum(widths[name] + GAP for name in row) - GAP for row in rows]
    inner = max(row_widths)
    boxes = {}
    for depth, (row, row_width) in enumerate(zip(rows, row_widths, strict=True)):
        x, y = MARGIN + (inner - row_width) / 2, MARGIN + depth * ROW
        for name in row:
            boxes[name] = Box(name, statuses.get(name, ""), visits[name], x, y, widths[name])
            x += widths[name] + GAP

    arrows = []
    lane = MARGIN + inner
    for source, target in edges:
        if boxes[target].y - boxes[source].y == ROW:
            path = _straight_down(boxes[source], boxes[target])
        else:
            lane += LANE
            path = _around(boxes[source], boxes[target], lane)
        on_failure = source in nodes and nodes[source].on_failure == target
        arrows.append(Arrow(source, target, path, taken[source, target], on_failure))
    height = len(rows) * ROW - (ROW - HEIGHT) / 2 + MARGIN
    return Drawing(list(boxes.values()), arrows, lane + MARGIN, height, is_whole=bool(graph))


def _progress(state: State, turns: list[Routed]) -> tuple[dict[str, str], Counter[str]]:
    statuses = {}
    stages = Counter[tuple[str, str]]()
    for turn in turns:
        stages.update(turn.stages)
        for (name, _), call in zip(turn.stages, turn.calls, strict=True):
            statuses[name] = _status(state, state.calls[call.id])
    if not turns[-1].calls:  # the flow stopped here: at a failure, or at the limit on visits
        for name, _ in turns[-1].waiting:
            if statuses.get(name) == "done":
                statuses[name] = "stopped"
    visits = Counter[str]()
    for (name, _), count in stages.items():
        visits[name] = max(visits[name], count)
    return statuses, visits


def _status(state: State, call: CallState) -> str:
    if call.finished:
        return "done" if call.finished.ok else "failed"
    if not state.ended:
        return "running"
    return "pending" if state.ended.outcome == "pending" else "stopped"


def _rows(names: list[str], edges: list[Edge]) -> list[list[str]]:
    """Put each node below all that lead to it, other than by an edge that closes a cycle."""
    targets: dict[str, list[str]] = defaultdict(list)
    for source, target in edges:
        targets[source].append(target)
    finished: list[str] = []  # in the order in which a depth-first walk leaves them
    seen = set()
    for root in names:
        path = [] if root in seen else [(root, iter(targets[root]))]
        seen.add(root)
        while path:
            name, unvisited = path[-1]
            if (following := next(unvisited, None)) is None:
                finished.append(name)
                path.pop()
            elif following not in seen:
                seen.add(following)
                path.append((following, iter(targets[following])))

    order = {name: place for place, name in enumerate(reversed(finished))}
    depths = dict.fromkeys(names, 0)
    for name in order:
        for target in targets[name]:
            if order[target] > order[name]:
                depths[target] = max(depths[target], depths[name] + 1)
    rows: list[list[str]] = [[] for _ in range(max(depths.values()) + 1)]
    for name, depth in depths.items():
        rows[depth].append(name)
    return rows


def _width(name: str, visits: int) -> float:
    wide = (measure(name).bound - len(name)) // 2
    return 44 + 7.3 * (len(name) + wide + 4 * (visits > 1))


def _straight_down(source: Box, target: Box) -> str:
    start, end = round(source.x + source.width / 2), round(target.x + target.width / 2)
    top, bottom = source.y + HEIGHT, target.y - 9
    middle = (top + bottom) / 2
    return f"M{start} {top} C{start} {middle} {end} {middle} {end} {bottom} v8"


def _around(source: Box, target: Box, lane: float) -> str:
    """Go through the gaps between the rows and along a lane at the side, so as to cross no box."""
    start, end = round(source.x + source.width - 14), round(target.x + target.width - 14)
    return f"M{start} {source.y + HEIGHT} v10 H{lane:.0f} V{target.y - 15} H{end} v14"
