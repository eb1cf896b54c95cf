"""The agent for AG-UI front ends. docs/ag-ui.md describes it.

door     one request: start or resume a run, and stream it
request  what a request asks for
stream   a run's events, as AG-UI's
ids      how calls and interrupts name their run, so that the server keeps nothing between requests
"""

from plainloop.errors import missing_extra

try:
    from plainloop.ag_ui.door import answer
except ModuleNotFoundError as error:
    raise missing_extra("ag-ui", "AG-UI") from error

__all__ = ["answer"]
