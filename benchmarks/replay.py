"""The CPU time of 1,000 ten-step runs, and of replaying them: python benchmarks/replay.py

The model is scripted and in this process, so running is as cheap as it can be.
"""

import tempfile
import time

from plainloop import Agent, tool
from plainloop.evals import replay
from plainloop.testing import ScriptedModel, call

RUNS = 1000


@tool(read_only=True)
def read_page(number: int) -> dict:
    """Read a page."""
    return {"number": number, "text": "word " * 40}


script = [*(call("read_page", number=number) for number in range(9)), "Done."] * RUNS
with (
    tempfile.TemporaryDirectory() as folder,
    Agent(ScriptedModel(script), tools=[read_page], store=f"{folder}/store.db") as agent,
):
    start = time.process_time()
    ids = [agent.run("Read it all.").id for _ in range(RUNS)]
    middle = time.process_time()
    results = replay(agent, *ids)
    end = time.process_time()
assert all(result.same and result.requests == 10 for result in results)
print(f"running {middle - start:.2f} s, replaying {end - middle:.2f} s")
