"""Code mode. docs/many-tools.md describes it."""

from plainloop.extensions.code_mode.source import CodeMode

__all__ = ["CodeMode"]
