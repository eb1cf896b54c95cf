"""Every exception that plainloop raises, or that it gives a meaning to."""

from typing import Any, Literal

Reason = Literal[
    "steps", "cost", "tokens", "time", "repeating", "context",
    "model_error", "asked", "guard", "cancelled", "superseded", "crashing", "quota", "error",
]  # fmt: skip

FailureKind = Literal["transient", "overflow", "fatal"]


class PlainloopError(Exception):
    """The base of plainloop's errors. The message names the cause and the remedy."""


class SetupError(PlainloopError, ValueError):
    """A mistake in how an agent, a tool, a model or a call to one of them is written."""


class UnknownRun(PlainloopError, LookupError):
    """No such run is in the store, or it belongs to another user."""


class RunBusy(PlainloopError):
    """A live process is working on the run."""


class StoreError(PlainloopError):
    """The store cannot be read or written. No effect starts until it can."""


class Transient(Exception):
    """Raise this from a tool to say "nothing happened, try later"."""


class ToolError(Exception):
    """Raise this from a tool to give the model exactly this message as a failed result."""


class Stop(Exception):
    """Raise this from a guard to end the run. The message goes into the summary for staff."""

    def __init__(self, message: str = "A guard stopped the run.", reason: Reason = "guard") -> None:
        super().__init__(message)
        self.reason: Reason = reason
        self.run_id: str | None = None  # in a team: the run whose ceiling was reached


class ModelError(PlainloopError):
    """A request to a model failed.

    Args:
        kind: "transient" is retried, "overflow" is compacted and retried, "fatal" is neither.
        billed: Whether the provider may charge for the request. If so it keeps its reservation.
        retry_after: The seconds that the provider asked us to wait.
        window: The model's context window, where an overflow error states it.
        learned: What the refusal taught about this model, as JSON. It is recorded, and comes back
            in `Request.learned` for the rest of the conversation.
        rate_limited: Whether it was one request too many. A run then keeps trying while it has
            time, unless it has a fallback.
        blames_prompt: False if no change to the prompt could help, as with a wrong key.
    """

    def __init__(
        self,
        message: str,
        kind: FailureKind = "fatal",
        *,
        billed: bool = False,
        retry_after: float | None = None,
        window: int | None = None,
        learned: dict[str, Any] | None = None,
        rate_limited: bool = False,
        blames_prompt: bool = True,
    ) -> None:
        super().__init__(message)
        self.kind: FailureKind = kind
        self.billed = billed
        self.retry_after = retry_after
        self.window = window
        self.learned = learned or {}
        self.rate_limited = rate_limited
        self.blames_prompt = blames_prompt


def missing_extra(extra: str, feature: str) -> SetupError:
    return SetupError(
        f'{feature} needs the "{extra}" extra: run pip install ".[{extra}]" in your clone of '
        f'plainloop, or pip install "plainloop[{extra}] @ git+<its URL>".'
    )
