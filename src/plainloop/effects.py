"""The places where a run touches the world. Replay and evaluation put their own in."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from plainloop.messages import ModelInfo, Reply, Request
from plainloop.protocols import ChatModel, OnText
from plainloop.tools.tool import Context

if TYPE_CHECKING:
    from plainloop.run import Run
    from plainloop.tools.job import ValidatedCall


class Effects:
    """A run hands its own down to its sub-agents."""

    leaving = False  # set by a worker that shuts down: a cancelled run goes back to the queue

    def between(self) -> None:
        """Called when one effect is over and the next has not begun."""

    def prepare(self, model: ChatModel, run: "Run | None") -> Awaitable[ModelInfo]:
        """`run` is None for the check of the set-up, before a run begins."""
        return model.prepare()

    def complete(self, run: "Run", request: Request, on_text: OnText | None) -> Awaitable[Reply]:
        assert run.model
        return run.model.complete(request, on_text)

    def invoke(
        self, run: "Run", job: "ValidatedCall", context: Callable[[], Context]
    ) -> Awaitable[Any]:
        return job.tool.invoke(job.arguments, context)

    def memory(self, run: "Run", memory: Any) -> Any:
        return memory
