"""A model that does what the latest message says, and a bank whose ledger is outside plainloop."""

import json
import threading
import time

from plainloop import Agent, Call, Context, ModelInfo, Rate, Reply, Usage, tool


def orders(*calls):
    """Write a message on which `Obedient` makes these calls, a reply for each, then answers."""
    replies = [each if isinstance(each, list) else [each] for each in calls]
    return json.dumps([[[call.name, call.arguments] for call in reply] for reply in replies])


class Obedient:
    def __init__(self, price=(0, 0), answer="Done."):
        self.requests, self.price, self.answer = [], price, answer

    async def prepare(self):
        return ModelInfo("obedient", (Rate(*self.price),), max_output=100)

    async def complete(self, request, on_text):
        self.requests.append(request)
        messages = request.messages
        last = max(n for n, each in enumerate(messages) if each.source in ("goal", "sent"))
        plan = json.loads(messages[last].text) if messages[last].text.startswith("[[") else []
        made = sum(each.role == "assistant" for each in messages[last:])
        calls = tuple(Call(*pair) for pair in plan[made]) if made < len(plan) else ()
        if on_text and not calls:
            on_text(self.answer)
        return Reply("" if calls else self.answer, calls, usage=Usage(100, 100))

    @property
    def prompt(self):
        """Return the text of the latest request's messages."""
        return "\n".join(message.text for message in self.requests[-1].messages)


class Gateway(Exception):
    def __init__(self, status_code):
        self.status_code = status_code


class Bank:
    """Each refund takes effect, and then meets the next of `troubles`, if there is one."""

    def __init__(self, *troubles):
        self.troubles, self.paid, self.keys = list(troubles), [], []
        self.model = Obedient()

    def refund(self, order: str, context: Context, note: str = "") -> str:
        """Refund an order."""
        self.paid.append(order)
        self.keys.append(context.idempotency_key)
        trouble = self.troubles.pop(0) if self.troubles else None
        if isinstance(trouble, BaseException):
            raise trouble
        if trouble:
            trouble()
        return f"refunded {order}"

    def agent(self, *more, marks=None, **options):
        return Agent(self.model, tools=[tool(self.refund, **marks or {}), *more], **options)


def in_background(work):
    """Start a function on a thread, and return a function that waits for its value."""
    values = []
    thread = threading.Thread(target=lambda: values.append(work()), daemon=True)
    thread.start()

    def value():
        thread.join(60)
        return values[0]

    return value


def until(condition):
    give_up = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < give_up
        time.sleep(0.01)
    return value
