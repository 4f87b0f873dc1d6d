"""Ollama, which drops the start of a long prompt without a word, and ignores `num_ctx` here."""

import os

from retinue.errors import ContextOverflow
from retinue.messages import Reply
from retinue.models.base import ModelRequest, Sink
from retinue.models.http.model import Vendor
from retinue.models.openai_chat import ChatModel

SMALLEST_WINDOW, USUAL_WINDOW = 2048, 4096


class OllamaModel(ChatModel):
    """A model served by Ollama. It raises `ContextOverflow` where Ollama would drop text."""

    vendor = Vendor("ollama", "", "OLLAMA_BASE_URL", ("OLLAMA_API_KEY",))
    _served: int | None = None

    def default_url(self) -> str:
        """Return the URL from OLLAMA_BASE_URL, else from OLLAMA_HOST.

        The latter may leave out the scheme or, with no scheme, the port.
        """
        host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/") or "127.0.0.1"
        if "://" not in host:
            has_port = host.rpartition(":")[2].isdigit()
            host = f"http://{host}" if has_port else f"http://{host}:11434"
        return super().default_url() or f"{host}/v1"

    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        if (size := request.size()) > SMALLEST_WINDOW * 0.7:
            self._served = self._served or await self.find_window()
            self.window = min(filter(None, (self._served, self.window)), default=USUAL_WINDOW)
            if size > self.window:
                raise self._overflow()
        reply = await super().reply(request, sink)
        used = reply.usage.input_tokens + reply.usage.output_tokens
        if self._served and used >= self._served:  # It shifted its window while it wrote.
            sink.retrying("The context window is full.", 0)
            raise self._overflow()
        return reply

    async def find_window(self) -> int | None:
        """The window that the model is loaded with, which is seldom the one that it could have."""
        api = self.base_url.removesuffix("/v1") + "/api"
        for attempt in range(2):
            match await self.look_up(f"{api}/ps"):
                case {"models": loaded}:
                    for entry in loaded or ():
                        if entry.get("name") in (self.model, f"{self.model}:latest"):
                            return entry.get("context_length")  # type: ignore[no-any-return]
                    if not attempt:  # A request with no prompt loads it.
                        await self.look_up(f"{api}/generate", {"model": self.model})
                case _:
                    break
        return None

    def _overflow(self) -> ContextOverflow:
        return ContextOverflow(
            f"{self.name} has a window of {self.window} tokens, and would silently drop part of "
            "this request. Start Ollama with a larger OLLAMA_CONTEXT_LENGTH."
        )
