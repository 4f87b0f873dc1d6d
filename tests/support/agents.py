"""Short ways to build scripted teams."""

import asyncio

from retinue import Agent, tool
from retinue.messages import ToolMessage
from retinue.testing import ScriptedModel


def results(request):
    return [message.text for message in request.messages if isinstance(message, ToolMessage)]


def echo(request):
    """A step that answers with the results of the last reply's calls."""
    texts = []
    for message in reversed(request.messages):
        if not isinstance(message, ToolMessage):
            break
        texts.insert(0, message.text)
    return " | ".join(texts)


def last(request):
    """A step that answers with the last message."""
    return request.messages[-1].text


def scripted(name, *steps, strict=True, delay=0, **options):
    return Agent(name, model=ScriptedModel(*steps, strict=strict, delay=delay), **options)


def payer(log, **options):
    @tool(**{"approval": True} | options)
    def pay(price: float, currency: str = "EUR") -> str:
        log.append(price)
        return f"paid {price}"

    return pay


def fails_first(*errors, then):
    """A step that raises each error in turn, as in an outage, and afterwards gives `then`."""
    left = list(errors)
    return lambda request: left.pop(0) if left else then


class Latch:
    """A tool that blocks until it is opened."""

    def __init__(self, **options):
        self.reached, self.opened, self.runs = asyncio.Event(), asyncio.Event(), 0

        async def hold() -> str:
            self.runs += 1
            self.reached.set()
            await self.opened.wait()
            return "held"

        self.tool = tool(**options)(hold)
