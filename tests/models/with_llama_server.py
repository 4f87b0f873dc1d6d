"""Against a server that we did not write: `python tests/models/with_llama_server.py MODEL.gguf`.

It needs `llama-server` on PATH (conda-forge's llama.cpp) and any small chat model.
"""

import asyncio
import socket
import subprocess
import sys

from retinue import Agent, Session, TextDelta
from retinue.models.anthropic import AnthropicModel
from retinue.models.openai_chat import ChatModel


def weather(city: str) -> str:
    """Get the weather."""
    return f"Sunny in {city}."


async def check(url):
    for model in (
        ChatModel("m", base_url=f"{url}/v1", settings={"max_tokens": 40}),
        AnthropicModel("m", base_url=url, settings={"max_tokens": 40}),
    ):
        session = Session(
            Agent("main", "Be brief.", model=model, tools=[weather]), store=":memory:"
        )
        for prompt in ("What is the capital of France?", "And of Italy?"):
            deltas = [e.text async for e in session.stream(prompt) if isinstance(e, TextDelta)]
            result = await session.result()
            assert result.status in ("done", "limited") and len(deltas) > 1, result
            assert "".join(deltas).endswith(result.output) and result.usage.output_tokens
            print(model.name, result.status, repr(result.output), result.usage)
    print("window:", await ChatModel("m", base_url=f"{url}/v1").find_window())


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", sys.argv[1], "--port", str(port), "-c", "2048"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            next(line for line in server.stdout if "listening on" in line)
            asyncio.run(check(f"http://127.0.0.1:{port}"))
        finally:
            server.kill()
