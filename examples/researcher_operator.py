"""An operator that may write, and a researcher that can only read the files in ./inbox.

    plainloop run examples/researcher_operator.py "Find the deadline in my inbox and make a memo"

The inbox holds outsiders' text. Distrust comes back with the researcher's answer, so whatever a
file may have told the model, the operator's memo waits for your approval.

The embedded model does not ask the researcher, and writes nothing. Use a larger model.
"""

from plainloop import Agent, tool, toolbox

researcher = Agent(
    name="researcher",
    description="Finds facts in the inbox. Use it for questions on mail. Fails if it is empty.",
    instructions="List the files, read those that matter, and report what they say.",
    tools=[tool(each, untrusted=True) for each in toolbox.files("inbox") if each.read_only],
)
agent = Agent(
    name="operator",
    instructions="Get the facts from the researcher first. Then do what the user asked.",
    tools=[researcher, toolbox.memo()],
    max_steps=10,
)
