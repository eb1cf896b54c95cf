"""Puts runs with writes through three workers that are killed and frozen, and restarts the server.

    python benchmarks/chaos.py [--runs 2000] [--seed 0] [--max-seconds 600]

It fails if a run is lost, a write repeats, a thread loses its order, or time runs out. Each write
adds a line to a file, by which the script settles a call in doubt, as a person would. The set-up
is that of fleet.py.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from fleet import new_fleet

from plainloop import RunBusy
from plainloop.events import Resumed

SCRIPT = "write read write read write"
WRITES = (0, 2, 4)
FAULTS = ("kill", "freeze", "crash of the server", "kill", "SIGTERM", "restart of the server")


def inflict(fault, fleet, chance):
    victim = chance.choice([worker for worker in fleet.workers if worker.poll() is None])
    if fault == "freeze":
        victim.send_signal(signal.SIGSTOP)
        time.sleep(chance.uniform(7, 10))
        victim.send_signal(signal.SIGCONT)
    elif fault in ("kill", "SIGTERM"):
        victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        assert victim.wait(60) == (-signal.SIGKILL if fault == "kill" else 0)
        fleet.start_worker()
    else:
        fleet.server.stop("immediate" if "crash" in fault else "fast")
        time.sleep(chance.uniform(0, 5))
        fleet.server.start()


def ledger(fleet):
    file = fleet.server.folder / "writes"
    return file.read_text("utf-8").splitlines() if file.exists() else []


def settle(fleet, run_id):
    [call] = fleet.agent.result(run_id).pending
    assert call.kind == "in_doubt"
    happened = f"{run_id} {call.arguments['step']}" in ledger(fleet)
    decision = {"results": {call.id: "refunded"}} if happened else {"approve": [call.id]}
    with contextlib.suppress(RunBusy):
        fleet.agent.resume(run_id, **decision)
    return "in doubt, had happened" if happened else "in doubt, had not happened"


def shake(fleet, args):
    chance, tally = random.Random(args.seed), collections.Counter()
    give_up, faults = time.monotonic() + args.max_seconds, itertools.cycle(FAULTS)
    while fleet.agent.runs(outcome="running", limit=1):
        assert time.monotonic() < give_up, "runs are still unfinished"
        time.sleep(chance.uniform(2, 4))
        inflict(fault := next(faults), fleet, chance)
        tally[fault] += 1
    time.sleep(2)  # for a call that a frozen worker had begun
    while pending := fleet.agent.runs(outcome="pending"):
        assert time.monotonic() < give_up, "runs are still pending"
        with ThreadPoolExecutor(20) as people:
            tally.update(people.map(lambda record: settle(fleet, record.id), pending))
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in [("--runs", 2000), ("--seed", 0), ("--max-seconds", 600)]:
        parser.add_argument(name, type=int, default=default)
    args, began = parser.parse_args(), time.monotonic()
    with new_fleet(model_delay=1) as fleet:
        # Threads do not write, since a later turn would withdraw an earlier one's call in doubt.
        turns = fleet.submit(args.runs // 20, "", thread=lambda number: str(number // 5))
        ids = fleet.submit(args.runs, SCRIPT)
        for _ in range(3):
            fleet.start_worker()
        while not ledger(fleet):
            time.sleep(0.1)
        tally = shake(fleet, args)

        lost = {*ids, *turns} - {record.id for record in fleet.agent.runs(outcome="done")}
        made = collections.Counter(ledger(fleet))
        wrong = sum(made[f"{run_id} {step}"] != 1 for run_id in ids for step in WRITES)
        for run_id in ids + turns:
            events = fleet.agent.events(run_id)
            assert [event.seq for event in events] == list(range(len(events)))
            tally["takeovers"] += sum(isinstance(e, Resumed) and e.crashes > 0 for e in events)
        for number, run_id in enumerate(turns):
            assert len(fleet.agent.result(run_id).messages) == 2 * (number % 5 + 1)
        log = (fleet.server.folder / "workers.log").read_text("utf-8")
        assert sum(worker.poll() is None for worker in fleet.workers) == 3, log
        assert "Traceback" not in log, log

    print(*(f"{name}: {count}" for name, count in tally.items()), sep="\n")
    print(f"{time.monotonic() - began:.0f} s, at a load of {os.getloadavg()[0]:.1f}")
    print(f"runs not done: {len(lost)} of {len(ids) + len(turns)}")
    print(f"writes missing or repeated: {wrong} of {len(ids) * len(WRITES)}")
    sys.exit(bool(lost or wrong))


if __name__ == "__main__":
    main()
