"""Real processes that start quickly, since they are forked from one that has imported plainloop."""

import multiprocessing
import os
import traceback

if "forkserver" in multiprocessing.get_all_start_methods():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["plainloop", "pytest", "asyncpg"])
else:
    context = multiprocessing.get_context("spawn")


def start(work, *arguments):
    """Call a module's function in a new process, with this one's folder and environment."""
    process = context.Process(target=_enter, args=(dict(os.environ), work, arguments), daemon=True)
    process.start()
    return process


def race(work, count):
    """Call `work(number, line_up)` in several processes, and return their values in order.

    `line_up()` returns once they have all called it.
    """
    barrier, queue = context.Barrier(count, timeout=120), context.Queue()
    racers = [start(_report, work, number, barrier, queue) for number in range(count)]
    reports = sorted(queue.get(timeout=200) for _ in racers)
    for racer in racers:
        racer.join()
    errors = [error for _, error, _ in reports if error]
    assert not errors, "\n".join(errors)
    return [value for *_, value in reports]


def _enter(environment, work, arguments):
    os.environ.clear()
    os.environ.update(environment)
    work(*arguments)


def _report(work, number, barrier, queue):
    try:
        queue.put((number, "", work(number, barrier.wait)))
    except BaseException:
        barrier.abort()
        queue.put((number, traceback.format_exc(), None))
