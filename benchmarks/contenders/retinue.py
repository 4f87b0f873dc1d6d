# requires: ..
# requires +durable:
"""retinue, on its default limits, with the journal on disk in every workload."""

from collections.abc import AsyncIterator

from retinue import Agent, Session, TextDelta, tool
from retinue.models.openai_chat import ChatModel

from spec import API_KEY, INSTRUCTIONS, MODEL, TOOLS, WORKER_DESCRIPTION, Contender, Job


async def build(job: Job) -> Contender:
    model = ChatModel(MODEL, base_url=job.base_url, api_key=API_KEY)
    store = f"{job.directory}/journal.sqlite"
    # A tool that is not read-only has each start synced to disk before it runs.
    tools = [tool(read_only=job.variant != "durable")(function) for function in TOOLS]
    worker = Agent("worker", INSTRUCTIONS, description=WORKER_DESCRIPTION, tools=tools)
    declared = [*tools, worker] if job.delegates else tools
    agent = Agent("main", INSTRUCTIONS, model=model, tools=declared)

    async def run(prompt: str) -> str:
        result = await Session(agent, store=store).send(prompt)
        return result.output or result.error

    async def stream(prompt: str) -> AsyncIterator[str]:
        async for event in Session(agent, store=store).stream(prompt):
            if isinstance(event, TextDelta):
                yield event.text

    return run, stream
