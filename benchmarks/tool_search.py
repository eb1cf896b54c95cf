"""Measures tool search: recall, the time of a search, and the size of a request.

    python benchmarks/tool_search.py DATA_FOLDER [--embed local]

The folder holds search-NAME-tools.jsonl, with rows of {name, description, parameters}, and
search-NAME-queries.jsonl, with rows of {query, tool}. A third of the tools, chosen by a hash of
their names, is held out: the ranking was tuned without their queries.
"""

import argparse
import hashlib
import json
import statistics
import time
from pathlib import Path

import msgspec

from plainloop import Agent, Tool, ToolSearch
from plainloop.testing import ScriptedModel, call

MANY = 5000


def read_rows(file):
    with file.open(encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def as_tool(row, suffix=""):
    return Tool(row["name"] + suffix, row["description"], row["parameters"], lambda **_: "")


def is_held_out(query):
    return hashlib.sha256(f"held {query['tool']}".encode()).digest()[0] % 3 == 0


def report_recall(tools, queries, embed):
    search = ToolSearch(tools, embed=embed)
    hits = {"tuning": [], "held out": [], "all": []}
    for query in queries:
        hit = query["tool"] in [each.name for each in search.search(query["query"])]
        hits["held out" if is_held_out(query) else "tuning"].append(hit)
        hits["all"].append(hit)
    shares = (f"{part} {statistics.mean(h):.1%} of {len(h)}" for part, h in hits.items() if h)
    print(f"  in the first five, by {embed or 'words'}: {', '.join(shares)}")


def report_time(rows, queries):
    search = ToolSearch([as_tool(rows[n % len(rows)], f"_{n}") for n in range(MANY)])
    seconds = []
    for query in [queries[0], *queries]:
        began = time.process_time()
        search.search(query["query"])
        seconds.append(time.process_time() - began)
    first, *others = seconds
    median, slow = statistics.median(others), statistics.quantiles(others, n=20)[-1]
    print(f"  CPU time among {MANY:,} tools: the first search {first:.1f} s, then", end=" ")
    print(f"median {median * 1000:.1f} ms, 95th percentile {slow * 1000:.1f} ms")


def last_request_bytes(tools, goal, replies):
    model = ScriptedModel(replies)
    Agent(model, tools=tools, store=":memory:").run(goal)
    request = model.requests[-1]
    return len(msgspec.json.encode([request.instructions, request.tools, request.messages]))


def report_size(tools, queries):
    plain = last_request_bytes(tools, "Hello.", ["Done."])
    search = ToolSearch(tools)
    sizes = [
        last_request_bytes(
            [search], each["query"], [call("search_tools", query=each["query"]), "."]
        )
        for each in queries
    ]
    median = statistics.median(sizes)
    print(f"  a request: {plain:,} bytes with every tool listed; after one search,", end=" ")
    print(f"median {median:,.0f} (1/{plain / median:.0f}), most {max(sizes):,}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--embed", help='also measure with this embedder, such as "local"')
    args = parser.parse_args()
    files = sorted(args.folder.glob("search-*-tools.jsonl"))
    if not files:
        parser.error(f"{args.folder} holds no search-NAME-tools.jsonl")
    for file in files:
        rows = read_rows(file)
        queries = read_rows(file.with_name(file.name.replace("-tools.", "-queries.")))
        tools = list(map(as_tool, rows))
        print(f"{file.name}: {len(tools)} tools")
        report_recall(tools, queries, None)
        if args.embed:
            report_recall(tools, queries, args.embed)
        report_time(rows, queries)
        report_size(tools, queries)


if __name__ == "__main__":
    main()
