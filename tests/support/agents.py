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


def scripted(name, *steps, strict=True, delay=0, **options):
    return Agent(name, model=ScriptedModel(*steps, strict=strict, delay=delay), **options)


def payer(log, **options):
    @tool(**{"approval": True} | options)
    def pay(price: float, currency: str = "EUR") -> str:
        log.append(price)
        return f"paid {price}"

    return pay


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
