"""Memory in a run: relevant facts go in before it, and what is worth keeping comes out of it."""

from plainloop.extensions.memory.extension import Remembering

__all__ = ["Remembering"]
