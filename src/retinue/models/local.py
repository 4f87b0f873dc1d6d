"""The embedded model, in this process, through mistral.rs."""

import asyncio
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from retinue.errors import ConfigError, ContextOverflow, ModelError
from retinue.extras import needs
from retinue.messages import Reply, Usage
from retinue.models import prompting, steering
from retinue.models.base import Model, ModelRequest, Sink

log = logging.getLogger("retinue")

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FILES = ["config.json", "generation_config.json", "tokenizer*", "*.jinja", "model*.safetensors*"]

CACHED_BLOCKS, BLOCK = 64, 1600
"""On a CPU, mistral.rs never evicts a prompt from its cache, and keeps about 100 MB for each block
of this many characters. Reloading the model is the only way to free them."""

_engine_thread = ThreadPoolExecutor(1, "retinue-local")
"""One request at a time, since each uses every core."""


class LocalModel(Model):
    """A model from the Hugging Face hub or a folder. Its calls are held to their schemas.

    Args:
        quantization: Applied as the weights load; None keeps them as they are.
        without: Aids to turn off, such as `grounding` for a model that may work values out.
    """

    def __init__(
        self,
        source: str = DEFAULT,
        *,
        quantization: str | None = "Q6K",
        max_tokens: int = 512,
        without: Collection[str] = (),
    ) -> None:
        if unknown := set(without) - set(steering.AIDS):
            raise ConfigError(f"{min(unknown)!r} is no aid. They are {', '.join(steering.AIDS)}.")
        self._without = frozenset(without)
        os.environ.setdefault("RUST_LOG", "error")  # Its log would go to standard output.
        with needs("local"):
            import huggingface_hub  # noqa: F401
            import mistralrs  # noqa: F401
        self.name = f"local:{source}"
        self.window = 8192 - max_tokens if source == DEFAULT else None
        self._source, self._quantization, self._max_tokens = source, quantization, max_tokens

    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        loop, stop = asyncio.get_running_loop(), threading.Event()

        def on_text(text: str) -> None:
            if not stop.is_set():
                loop.call_soon_threadsafe(sink.text, text)

        try:
            return await loop.run_in_executor(_engine_thread, self._reply, request, on_text, stop)
        finally:
            stop.set()

    def converse(self, request: ModelRequest, generate: steering.Generate) -> steering.Said:
        return steering.Steering(request, generate, self._without).reply()

    def _reply(
        self, request: ModelRequest, on_text: Callable[[str], None], stop: threading.Event
    ) -> Reply:
        engine = _load(self._source, self._quantization)
        usage, context = Usage(requests=1), 0

        def generate(prompt: prompting.Prompt, shown: bool) -> tuple[str, bool]:
            nonlocal usage, context
            pieces, cut = [], False
            for chunk in engine.stream(prompt, self._max_tokens):
                if stop.is_set():
                    raise ModelError(f"{self.name} was stopped.")
                pieces.append(piece := chunk.choices[0].delta.content or "")
                if shown and piece:
                    on_text(piece)
                if prompt.give_up and "".join(pieces).startswith(prompt.give_up):
                    break
                cut = chunk.choices[0].finish_reason == "length"
                if chunk.usage:
                    usage += Usage(0, chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
                    context = max(context, chunk.usage.total_tokens)
            return "".join(pieces), cut

        text, calls, cut = self.converse(request, generate)
        return Reply(text, calls, "length" if cut else "end", usage, self.name, context=context)


class _Engine:
    def __init__(self, name: str, folder: Path, quantization: str | None) -> None:
        import mistralrs

        self._name = name
        which: Any = mistralrs.Which.Plain(model_id=str(folder))
        self._start = partial(mistralrs.Runner, which, in_situ_quant=quantization, prefix_cache_n=8)
        self._runner, self._cached_blocks = self._start(), 0
        added = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens", [])
        self._control_tokens = [token["content"] for token in added if token.get("special")]

    def stream(self, prompt: prompting.Prompt, max_tokens: int) -> Iterator[Any]:
        import mistralrs

        if self._cached_blocks >= CACHED_BLOCKS:
            del self._runner  # First, so that two copies are never in memory.
            self._runner = self._start()
            self._cached_blocks = 0
        self._cached_blocks += 1 + sum(len(text) for _, text in prompt.turns) // BLOCK
        request = mistralrs.ChatCompletionRequest(
            model="default",
            messages=[{"role": role, "content": self._inert(text)} for role, text in prompt.turns],
            grammar=prompt.grammar,
            grammar_type="lark" if prompt.grammar else None,
            temperature=0,
            max_tokens=max_tokens,
            enable_thinking=False,
            stream=True,
        )
        try:
            yield from self._runner.send_chat_completion_request(request)  # type: ignore[misc]
        except ValueError as error:
            too_long = "too long" in str(error) or "maximum" in str(error)
            kind = ContextOverflow if too_long else ModelError
            raise kind(f"{self._name} failed: {_first_line(error)}") from None

    def _inert(self, text: str) -> str:
        """Text that spells a control token would otherwise end its turn and forge another."""
        for token in self._control_tokens:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text


@cache
def _load(source: str, quantization: str | None) -> _Engine:
    folder, started = _folder(source), time.monotonic()
    log.warning(f"Loading {source}; on two cores, the default model takes about 30 s.")
    try:
        engine = _Engine(f"local:{source}", folder, quantization)
    except (ValueError, OSError) as error:
        raise ModelError(
            f"local:{source} cannot be loaded: {_first_line(error)}. It needs a chat model "
            "with config.json, tokenizer.json and safetensors weights."
        ) from None
    log.warning(f"Loaded in {time.monotonic() - started:.0f} s.")
    return engine


def _folder(source: str) -> Path:
    from huggingface_hub import snapshot_download

    if (folder := Path(source).expanduser()).is_dir():
        return folder
    with suppress(OSError, ValueError):
        cached = Path(snapshot_download(source, allow_patterns=FILES, local_files_only=True))
        if _is_complete(cached):
            return cached
    size = " (3.4 GB)" if source == DEFAULT else ""
    log.warning(f"Downloading {source}{size} from Hugging Face. This happens once.")
    try:
        return Path(snapshot_download(source, allow_patterns=FILES))
    except Exception as error:
        raise ModelError(
            f"local:{source} is not a folder, and cannot be downloaded: {_first_line(error)}. "
            "Check the name and the network."
        ) from None


def _is_complete(folder: Path) -> bool:
    """An interrupted download leaves some of the files."""
    index = folder / "model.safetensors.index.json"
    weights = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else []
    needed = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    return all(
        (folder / name).exists() for name in needed | (set(weights) or {"model.safetensors"})
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
