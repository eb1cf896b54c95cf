"""The names that the copying of a store imports."""

from plainloop.memory.stores import FactStore, open_store

__all__ = ["FactStore", "open_store"]
