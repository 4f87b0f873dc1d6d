"""The embedded model, on this machine, through mistral.rs."""

import asyncio
import json
import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import asdict

from retinue.errors import ConfigError, ModelError, install_hint
from retinue.messages import Reply, Usage
from retinue.models.base import Model, ModelRequest, Sink
from retinue.models.hub import download
from retinue.models.local import prompting, steering
from retinue.models.local.engine import Engine
from retinue.models.local.request import SteeredRequest

log = logging.getLogger("retinue")

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FILES = ["config.json", "generation_config.json", "tokenizer*", "*.jinja", "model*.safetensors*"]

_engine_thread = ThreadPoolExecutor(1, "retinue-local")
"""The thread that runs requests one at a time, since each uses every core."""


class LocalModel(Model):
    """A model from the Hugging Face hub or a folder. Its calls are held to their schemas.

    Args:
        quantization: Applied as the weights load; None keeps them as they are.
        without: Aids to turn off, such as `grounding` for a model that may work values out.
    """

    is_steered = True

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
        if not find_spec("mistralrs"):
            raise ConfigError(f"The embedded model needs an extra: {install_hint('local')}.")
        self.name = f"local:{source}"
        self.window = 8192 - max_tokens if source == DEFAULT else None
        self._source = source
        self._quantization = quantization
        self._max_tokens = max_tokens

    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        loop = asyncio.get_running_loop()
        stop = threading.Event()

        def on_text(text: str) -> None:
            if not stop.is_set():
                loop.call_soon_threadsafe(sink.text, text)

        try:
            return await loop.run_in_executor(_engine_thread, self._reply, request, on_text, stop)
        finally:
            stop.set()

    def converse(self, request: ModelRequest, generate: steering.Generate) -> steering.Draft:
        if not isinstance(request, SteeredRequest):
            request = SteeredRequest(**asdict(request))
        return steering.Steering(request, generate, self._without).reply()

    def _reply(
        self, request: ModelRequest, on_text: Callable[[str], None], stop: threading.Event
    ) -> Reply:
        engine = _load(self._source, self._quantization)
        usage = Usage(requests=1)
        context = 0

        def generate(prompt: prompting.Prompt, shown: bool) -> tuple[str, bool]:
            nonlocal usage, context
            text = ""
            cut = False
            with closing(engine.stream(prompt, self._max_tokens)) as pieces:
                for piece in pieces:
                    if stop.is_set():
                        raise ModelError(f"{self.name} was stopped.")
                    text += piece["text"]
                    if shown and piece["text"]:
                        on_text(piece["text"])
                    if text.startswith(prompt.give_up):
                        break
                    cut = cut or piece["cut"]
                    if piece["usage"]:
                        usage += Usage(0, *piece["usage"])
                        context = max(context, sum(piece["usage"]))
            return text, cut

        text, calls, cut = self.converse(request, generate)
        return Reply(text, calls, "length" if cut else "end", usage, self.name, context=context)


@cache
def _load(source: str, quantization: str | None) -> Engine:
    folder = _folder(source)
    started = time.monotonic()
    log.warning(f"Loading {source}; on two cores, the default model takes about 30 s.")
    try:
        engine = Engine(f"local:{source}", folder, quantization)
    except ModelError as error:
        raise ModelError(
            f"{str(error).rstrip('.')}. It needs a chat model with config.json, tokenizer.json and "
            "safetensors weights."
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
        return download(source, FILES)
    except Exception as error:
        raise ModelError(
            f"local:{source} is not a folder, and cannot be downloaded: {_first_line(error)}. "
            "Check the name and the network."
        ) from None


def _is_complete(folder: Path) -> bool:
    """Whether a model's folder has all its files. An interrupted download leaves only some."""
    index = folder / "model.safetensors.index.json"
    weights = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else []
    needed = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    return all(
        (folder / name).exists() for name in needed | (set(weights) or {"model.safetensors"})
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
