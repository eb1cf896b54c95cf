"""Asking the user, in the middle of a run."""

from plainloop.errors import ToolError
from plainloop.tools.context import Question
from plainloop.tools.tool import tool


@tool(read_only=True)
async def ask_user(question: str) -> Question:
    """Ask the user for something that only they can tell you, and wait for their answer.

    Use it rather than guess a missing value. It fails if the question is empty.

    Args:
        question: One short question, in the user's language.
    """
    if not question.strip():
        raise ToolError("The question is empty: say what you need to know.")
    return Question(question)
