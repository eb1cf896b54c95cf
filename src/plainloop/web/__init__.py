"""The viewer, the inbox and the API, as one ASGI app. docs/web.md and docs/api.md describe it."""

from plainloop.errors import missing_extra
from plainloop.service import Caller

try:
    from plainloop.web.app import App
except ModuleNotFoundError as error:
    raise missing_extra("web", "The web app") from error

__all__ = ["App", "Caller"]
