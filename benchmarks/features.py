"""The CPU time of each feature, through each door, at a usual size and at ten times it.

    python benchmarks/features.py [WORD ...] [--doors DOOR ...]

A figure is the mean over a second, after one run to warm up, of this process and those that it
starts, without the model's. The journal is on disk.
"""

import argparse
import contextlib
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
    os.environ.update(FEATURE=feature, SIZE=str(size))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        job = jobs.FEATURES[feature][1](size)
        with job.agent:
            job.fill()
            for door in doors:
                if not takes(door, job):
                    yield "-"
                    continue
                with DOORS[door](job.agent, APP) as go:
                    cost = mean_cpu(lambda: go(job.goal, **job.options), model_server) * 1e3
                yield f"{cost:,.0f}" if cost > 9.95 else f"{cost:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the features whose name has one of them")
    parser.add_argument("--doors", nargs="+", choices=DOORS, default=list(DOORS))
    args = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", 0))
    os.environ["MODEL_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    (server := multiprocessing.Process(target=serve, args=[listener], daemon=True)).start()
    print(
        f"| CPU ms a run | sizes | {' | '.join(args.doors)} |\n|---{'|--:' * len(args.doors)}|--:|"
    )
    for feature, (size, _) in jobs.FEATURES.items():
        if any(word in feature for word in args.words or [""]):
            small, large = (
                list(measure(feature, n, args.doors, server.pid)) for n in (size, size * 10)
            )
            cells = [f"{size:,} / {size * 10:,}", *map("{} / {}".format, small, large)]
            print(f"| {feature} | {' | '.join(cells)} |", flush=True)
    cost = mean_cpu(lambda: subprocess.check_output([*PLAINLOOP, "--help"]), server.pid)
    print(f"\n`plainloop --help` takes {cost * 1e3:.0f} ms.")


if __name__ == "__main__":
    main()
