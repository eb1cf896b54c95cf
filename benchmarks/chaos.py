"""Puts runs through three workers that are killed and frozen, and restarts the database meanwhile.

    python benchmarks/chaos.py [--runs 1000] [--seed 0] [--max-seconds 600] [--pooler]

The runs write, run scripts that write, sleep, wait for deliveries and get messages, under a quota.
It fails if a run is lost, a write repeats, a message or a delivery is lost or applied twice, a
thread loses its order, a user passes the quota, or time runs out. Each write adds a line to a file,
by which a call in doubt is settled, as a person would. The set-up is that of fleet.py.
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

import fleet as set_up

from plainloop import RunBusy
from plainloop.events import CallFinished, Received, Resumed

QUOTA_CENTS = 5
APP = f"""{set_up.APP}
from plainloop import CodeMode, Quota

model = Model("scripted", base_url=os.environ["MODEL_URL"], price=(1, 4), max_output=300)
quota = Quota(cents={QUOTA_CENTS}, per=timedelta(days=1))
agent = Agent(model, tools=[*tools, CodeMode([write])], quota=quota, max_seconds=3600)
"""
# Each kind of run, with the steps that its writes must leave in the file.
TALKING, SCRIPTED = "write read wait write", "run_code sleep write"
WRITES = {TALKING: (0, 3), SCRIPTED: (100, 200, 2)}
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
        fleet.wait_until_ready()
    else:
        fleet.server.stop("immediate" if "crash" in fault else "fast")
        time.sleep(chance.uniform(0, 5))
        fleet.server.start()


def ledger(fleet):
    file = fleet.folder / "writes"
    return file.read_text("utf-8").splitlines() if file.exists() else []


def talk(fleet, run_id):
    """Send a message and deliver twice, wherever the run is by now. Tell if it took the message."""
    is_accepted = fleet.agent.send(run_id, "Hurry.")
    for value in ("first", "second"):
        with contextlib.suppress(RunBusy):  # the value is stored all the same
            fleet.agent.deliver(run_id, value)
    return is_accepted


def settle(fleet, item, name):
    happened = f"{name} {item.arguments['step']}" in ledger(fleet)
    decision = {"results": {item.id: "refunded"}} if happened else {"approve": [item.id]}
    with contextlib.suppress(RunBusy):
        fleet.agent.resume(item.run_id, **decision)
    return "in doubt, had happened" if happened else "in doubt, had not happened"


def shake(fleet, args, names):
    """Inflict faults while runs are at work, and then settle what is in doubt."""
    chance, tally = random.Random(args.seed), collections.Counter()
    give_up, faults = time.monotonic() + args.max_seconds, itertools.cycle(FAULTS)
    while fleet.agent.runs(outcome="running", limit=1) and tally.total() < 2 * len(FAULTS):
        time.sleep(chance.uniform(2, 4))
        inflict(fault := next(faults), fleet, chance)
        tally[fault] += 1
    time.sleep(2)  # for a call that a frozen worker had begun
    while fleet.agent.runs(outcome="running", limit=1) or fleet.agent.pending(limit=1):
        assert time.monotonic() < give_up, f"runs are unfinished: {fleet.agent.pending(limit=3)}"
        doubts = fleet.agent.pending(kind="in_doubt")
        with ThreadPoolExecutor(20) as people:
            tally.update(people.map(lambda item: settle(fleet, item, names[item.run_id]), doubts))
        time.sleep(0.5)
    return tally


def find_faults(fleet, runs, heard, turns, greedy, tally):
    """Count each kind of thing that must not happen."""
    agent, made = fleet.agent, collections.Counter(ledger(fleet))
    records = {record.id: record for record in agent.runs()}
    wrong = collections.Counter()
    for run_id in [*runs, *turns]:
        events = agent.events(run_id)
        tally["takeovers"] += sum(isinstance(e, Resumed) and e.crashes > 0 for e in events)
        wrong["runs not done"] += records[run_id].outcome != "done"
        wrong["journals with a gap"] += [e.seq for e in events] != list(range(len(events)))
        if run_id in heard:
            messages = sum(isinstance(event, Received) for event in events)
            results = [e.text for e in events if isinstance(e, CallFinished) and e.name == "wait"]
            values = [text for text in results if "did not run" not in text]
            wrong["messages lost or doubled"] += messages != heard[run_id]
            wrong["deliveries lost or doubled"] += len(values) != 1 or "first" not in values[0]
    for name, script in enumerate(runs.values()):
        wrong["writes missing or repeated"] += sum(made[f"{name} {n}"] != 1 for n in WRITES[script])
    for number, run_id in enumerate(turns):
        wrong["turns out of order"] += len(agent.result(run_id).messages) != 2 * (number % 5 + 1)
    spent = sum(records[run_id].cost_cents for run_id in greedy)
    tally["runs that the quota stopped"] = sum(records[each].reason == "quota" for each in greedy)
    wrong["quotas passed"] += spent > QUOTA_CENTS or not tally["runs that the quota stopped"]
    tally["writes"], tally["messages"] = made.total(), sum(heard.values())
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in [("--runs", 1000), ("--seed", 0), ("--max-seconds", 600)]:
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--pooler", action="store_true")
    args, began = parser.parse_args(), time.monotonic()
    store = "PgBouncer" if args.pooler else "PostgreSQL"
    with set_up.new_fleet(store, app=APP, model_delay=1) as fleet:
        turns = [fleet.submit("", user=f"t{n // 5}", thread="t") for n in range(args.runs // 20)]
        runs = {}
        for name in range(args.runs):
            script = SCRIPTED if name % 4 == 0 else TALKING
            runs[fleet.submit(script, user=f"u{name // 2}", metadata={"name": name})] = script
        greedy = [fleet.submit("read " * 9, user="greedy") for _ in range(50)]
        for _ in range(3):
            fleet.start_worker()
        fleet.wait_until_ready()
        talking = [run_id for run_id, script in runs.items() if script == TALKING]
        with ThreadPoolExecutor(40) as users:
            accepted = users.map(lambda run_id: talk(fleet, run_id), talking)
            tally = shake(fleet, args, {run_id: name for name, run_id in enumerate(runs)})
        heard = dict(zip(talking, accepted, strict=True))
        wrong = find_faults(fleet, runs, heard, turns, greedy, tally)
        log = fleet.log.read_text("utf-8")
        assert sum(worker.poll() is None for worker in fleet.workers) == 3, log
        assert "Traceback" not in log, log

    print(*(f"{name}: {count}" for name, count in [*tally.items(), *wrong.items()]), sep="\n")
    print(f"{time.monotonic() - began:.0f} s, at a load of {os.getloadavg()[0]:.1f}")
    sys.exit(bool(wrong.total()))


if __name__ == "__main__":
    main()
