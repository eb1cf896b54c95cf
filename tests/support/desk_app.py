"""An app for `plainloop mcp`. It prints, which must not reach the client."""

import time
from pathlib import Path

from door_clients import Desk

from plainloop import tool


@tool
def slow() -> str:
    print("Writing.")
    Path("begun").touch()
    time.sleep(0.5)
    return "written"


print("Loading.")
agent = Desk().agent(slow)
