"""The run service: what a door may do with an agent's runs, with the caller's rights and no HTTP.

service   RunService, the one object that a door holds
rights    who may see and do what
views     what each caller is shown
forms     what a conversation's door puts to its user, and the answers
runner    the runs at work in this process, and following any run
sweeper   taking up interrupted runs and due mail
speech    a run as text that cannot be taken back
retries   finding a client's earlier attempt, if it sends no key
"""

from plainloop.service.errors import Forbidden, Overloaded, Stopping, VoidText
from plainloop.service.rights import Caller
from plainloop.service.runner import START, Cursor, RunHandle
from plainloop.service.service import RunService

__all__ = [
    "START",
    "Caller",
    "Cursor",
    "Forbidden",
    "Overloaded",
    "RunHandle",
    "RunService",
    "Stopping",
    "VoidText",
]
