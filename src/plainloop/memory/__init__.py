"""Long-term memory. docs/memory.md describes it."""

from plainloop.memory.memory import Memory
from plainloop.protocols import Fact

__all__ = ["Fact", "Memory"]
