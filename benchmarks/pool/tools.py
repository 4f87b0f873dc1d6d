"""The team that the pool's benchmark runs: `main` as in `run.py`, and `buyer`, which pauses."""

import os

import retinue
from retinue.messages import Reply
from retinue.models import ModelRequest, Sink
from retinue.models.openai_chat import ChatModel
from retinue.testing import ScriptedModel, call

import spec

_model = ChatModel(spec.MODEL, base_url=os.environ["BENCH_MODEL_URL"], api_key=spec.API_KEY)
main = retinue.Agent("main", spec.INSTRUCTIONS, model=_model, tools=spec.TOOLS)


class Forgetful(ScriptedModel):
    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        self.requests.clear()  # It would otherwise pass for the worker's own memory.
        return await super().reply(request, sink)


@retinue.tool(approval=True)
async def pay() -> str:
    return "paid"


buyer = retinue.Agent("buyer", model=Forgetful(call("pay"), "bought"), tools=[pay])
