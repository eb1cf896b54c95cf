"""Agent Skills. docs/many-tools.md describes them."""

from plainloop.extensions.skills.source import Skills

__all__ = ["Skills"]
