"""An analyst that answers questions about a folder of CSV files, and draws a chart.

    plainloop run examples/analyst.py --model qwen:qwen3.7-plus "Which region sold most? Chart it."

A skill tells it how this shop counts its sales. It computes with commands, which run under
bubblewrap (Linux) and see only `analysis/`, a copy of the sample data. Looking needs no approval.
Drawing the chart writes a file after reading data, so it asks first.
"""

import shutil
from pathlib import Path

from plainloop import Agent, Skills, toolbox

HERE = Path(__file__).with_suffix("")
FOLDER = Path("analysis")

if not FOLDER.exists():
    shutil.copytree(HERE / "data", FOLDER)

agent = Agent(
    name="analyst",
    instructions="You answer questions about the CSV files in the workspace. Load the skill that "
    "fits first. Compute each figure with a command, and never in your head.",
    tools=[Skills(HERE / "skills"), *toolbox.workspace(FOLDER)],
    max_steps=15,
)
