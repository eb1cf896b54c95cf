"""Measures what waiting runs cost a worker, and how soon it takes up what is due.

    python benchmarks/waiting.py [--runs 100000] [--stores SQLite PostgreSQL PgBouncer]

Each store is measured empty, and then with that many runs that wait: for approval, for an event,
for a time, and for their start, in equal parts. They are copies of four real runs. The set-up is
that of fleet.py.
"""

import argparse
import contextlib
import os
import random
import sqlite3
import statistics
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fleet import STORES, new_fleet

from plainloop.events import Asked, Resumed

IDLE_SECONDS = 10
TRIES = 5
# The columns that hold a run's id, or must differ from run to run.
OWN_VALUES = {"id", "run_id", "top_run_id", "conversation", "key"}


def fill(fleet, count):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    originals = [fleet.submit(name, metadata={"sleep": 86400}) for name in ("ask", "wait", "sleep")]
    for run_id in originals:
        assert fleet.agent.result(run_id, wait=60).pending
    originals.append(fleet.submit("read", at=tomorrow))
    for run_id in originals:
        for statement in copying(fleet, run_id, count // 4):
            execute(fleet, statement)
    if fleet.server:
        fleet.sql("VACUUM ANALYZE")  # as autovacuum would have done long ago
    assert int(execute(fleet, "SELECT count(*) FROM {p}runs WHERE outcome <> 'done'")[0]) >= count


def copying(fleet, run_id, count):
    """Yield the statements that copy a run's rows. Copy n has "-n" after its id."""
    copies = f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {count})"  # noqa: E501
    new_id = f"'{run_id}-' || n"
    for table, column in [("runs", "id"), ("calls", "run_id"), ("mail", "run_id")]:
        names = [name for name in columns(fleet, table) if name != "number"]
        quoted = ", ".join(f'"{name}"' for name in names)
        values = [
            f"\"{name}\" || '-' || n" if name in OWN_VALUES else f'"{name}"' for name in names
        ]
        values = ", ".join(values).replace('"item"', f"replace(item, '{run_id}', {new_id})")
        yield f"""{copies} INSERT INTO {{p}}{table} ({quoted})
            SELECT {values} FROM {{p}}{table}, copies WHERE {column} = '{run_id}'"""
    place, of_original = "copy.number, seq", "run = original.number"
    if not fleet.server:
        place = "(copy.number << 32) + (key & 4294967295)"
        of_original = "key >= original.number << 32 AND key < (original.number + 1) << 32"
    yield f"""{copies} INSERT INTO {{p}}commits
        SELECT {place}, replace(events, '{run_id}', copy.id), setup
        FROM copies CROSS JOIN {{p}}runs AS copy CROSS JOIN {{p}}runs AS original
        CROSS JOIN {{p}}commits WHERE copy.id = {new_id} AND original.id = '{run_id}'
        AND {of_original}"""


def columns(fleet, table):
    if not fleet.server:
        return execute(fleet, f"SELECT name FROM pragma_table_info('{table}')")
    sql = f"SELECT column_name FROM information_schema.columns WHERE table_name = '{{p}}{table}'"
    return execute(fleet, sql)


def execute(fleet, statement):
    """Run a statement on the store, and list the first value of each row."""
    if fleet.server:
        return fleet.sql(statement.replace("{p}", "plainloop_")).split()
    with contextlib.closing(sqlite3.connect(fleet.url, timeout=60)) as db, db:
        return [row[0] for row in db.execute(statement.replace("{p}", ""))]


def cpu_seconds(worker):
    """Add up the CPU time of a process's threads, to the nanosecond."""
    threads = Path(f"/proc/{worker.pid}/task").iterdir()
    return sum(int((each / "schedstat").read_text().split()[0]) for each in threads) / 1e9


def idle_percent(worker):
    time.sleep(2)
    before = cpu_seconds(worker)
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds(worker) - before) / IDLE_SECONDS * 100


def run_ms(fleet):
    """Time a run of three steps, from its submission to its end."""
    events = list(fleet.agent.follow(fleet.submit("read read")))
    assert events[-1].result.answer == "Done."
    return (events[-1].at - events[0].at) * 1e3


def timer_ms(fleet):
    run_id = fleet.submit("sleep", metadata={"sleep": random.uniform(0.3, 0.8)})
    while not fleet.agent.runs(id=run_id, outcome="done"):
        time.sleep(0.05)
    events = fleet.agent.events(run_id)
    [due] = [event.due for event in events if isinstance(event, Asked)]
    woken = next(event.at for event in events if isinstance(event, Resumed) and event.at >= due)
    return (woken - due) * 1e3


def delivery_ms(fleet):
    """Time a delivery, up to the end of the run that waited for it."""
    run_id = fleet.agent.result(fleet.submit("wait"), wait=60).id
    began = time.monotonic()
    assert fleet.agent.deliver(run_id, "ready").answer == "Done."
    return (time.monotonic() - began) * 1e3


def measure(fleet, store, waiting):
    worker = fleet.start_worker()  # a new one, which has had no work lately
    fleet.wait_until_ready()
    idle = idle_percent(worker)
    run = statistics.median(run_ms(fleet) for _ in range(4 * TRIES))
    timer = max(timer_ms(fleet) for _ in range(TRIES))
    delivery = max(delivery_ms(fleet) for _ in range(TRIES))
    after_work = idle_percent(worker)
    print(
        f"{store:10} {waiting:8} {idle:7.2f} {after_work:13.2f} {run:9.0f} {timer:9.0f} "
        f"{delivery:12.0f} {os.getloadavg()[0]:5.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    args = parser.parse_args()
    print("store       waiting  idle %  after work %  a run ms  timer ms  delivery ms  load")
    for store in args.stores:
        with new_fleet(store) as fleet:
            measure(fleet, store, 0)
            fill(fleet, args.runs)
            first = fleet.workers.pop()
            first.terminate()
            first.wait()
            fleet.log.write_text("", "utf-8")
            measure(fleet, store, args.runs)


if __name__ == "__main__":
    main()
