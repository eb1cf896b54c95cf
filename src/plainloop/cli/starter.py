"""The agent of `plainloop run "goal"` with no app: the starter tools, in the working directory."""

from plainloop import Agent, toolbox

agent = Agent(name="starter", tools=toolbox.starter())
