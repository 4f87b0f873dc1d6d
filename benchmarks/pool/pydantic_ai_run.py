"""One run of Pydantic AI on its Temporal integration. It prints the answer and the seconds."""

import asyncio
import sys
import time
from uuid import uuid4

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.temporal import (
    PydanticAIPlugin,
    PydanticAIWorkflow,
    TemporalDurability,
)
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

from spec import API_KEY, INSTRUCTIONS, MAX_TURNS, MODEL, TOOLS

address, url, prompt = sys.argv[1:]
agent = Agent(
    OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=API_KEY)),
    name="main",
    instructions=INSTRUCTIONS,
    tools=TOOLS,
    capabilities=[TemporalDurability()],
)


@workflow.defn(sandboxed=False)
class Run(PydanticAIWorkflow):
    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self, prompt: str) -> str:
        return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=MAX_TURNS))).output


async def main() -> None:
    client = await Client.connect(address, plugins=[PydanticAIPlugin()])
    async with Worker(client, task_queue="peer", workflows=[Run]):
        for text in ("loop 5", prompt):
            start = time.monotonic()
            answer = await client.execute_workflow(Run.run, text, id=uuid4().hex, task_queue="peer")
    print(answer, time.monotonic() - start)


asyncio.run(main())
