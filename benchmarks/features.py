"""The CPU time of each feature, through each door, at a usual size and at ten times it.

    python benchmarks/features.py [WORD ...] [--doors DOOR ...]

A figure is the mean over a second, after one run to warm up, of this process and those that it
starts, without the model's. The journal is on disk.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import socket
import subprocess
import tempfile
import time

import jobs
import psutil
from doors import DOORS, PLAINLOOP, takes
from scripted import serve

APP = f"{jobs.__file__}:app"


def mean_cpu(work, model_server):
    def spent():
        others = [each for each in psutil.Process().children() if each.pid != model_server]
        ended = sum(os.times()[2:4])
        return time.process_time() + ended + sum(sum(each.cpu_times()[:2]) for each in others)

    work()
    runs, before, end = 0, spent(), time.monotonic() + 1
    while time.monotonic() < end and runs < 200:
        work()
        runs += 1
    return (spent() - before) / runs


def measure(feature, size, doors, model_server):
    """The cost through each door, and that of each of the job's other commands."""

    def shown(work):
        cost = mean_cpu(work, model_server) * 1e3
        return f"{cost:,.0f}" if cost > 9.95 else f"{cost:.1f}"

    def command(line):
        words = line.format(run=job.agent.runs(limit=1)[0].id).split()
        subprocess.run([*PLAINLOOP, *words], check=True, capture_output=True)

    os.environ.update(FEATURE=feature, SIZE=str(size))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        job, costs = jobs.FEATURES[feature][1](size), {}
        with job.agent:
            job.fill()
            for door in (door for door in doors if takes(door, job)):
                with DOORS[door](job.agent, APP) as go:
                    costs[door] = shown(functools.partial(go, job.goal, **job.options))
            return costs | {line: shown(functools.partial(command, line)) for line in job.commands}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the features whose name has one of them")
    parser.add_argument("--doors", nargs="+", choices=DOORS, default=list(DOORS))
    args = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", 0))
    os.environ["MODEL_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    (server := multiprocessing.Process(target=serve, args=[listener], daemon=True)).start()
    print(f"| how many | of what | {' | '.join(args.doors)} |\n|--:|---|{'--:|' * len(args.doors)}")
    commands = ["", "| how many | of what | command | |", "|--:|---|---|--:|"]
    for feature, (size, _) in jobs.FEATURES.items():
        if any(word in feature for word in args.words or [""]):
            small, large = (measure(feature, n, args.doors, server.pid) for n in (size, size * 10))
            cells = {name: f"{small[name]} / {large[name]}" for name in small}
            start = f"| {size:,} / {size * 10:,} | {feature} |"
            print(start, *(f"{cells.pop(door, '-')} |" for door in args.doors), flush=True)
            commands += [f"{start} `{line}` | {cell} |" for line, cell in cells.items()]
    print(*commands, sep="\n")


if __name__ == "__main__":
    main()
