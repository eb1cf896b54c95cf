"""Replay, evaluation and the shipping check."""
