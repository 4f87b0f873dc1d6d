"""mistral.rs, in a process of its own that speaks lines of JSON.

On a CPU it never evicts a prompt from its cache, and only its exit gives that memory back. Loading
would also hold Python's GIL, and with it every other session.
"""

import json
import os
import select
import subprocess
import sys
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from retinue.errors import ContextOverflow, ModelError
from retinue.messages import Json
from retinue.models.local.prompting import Prompt

CACHED_BLOCKS, BLOCK = 64, 1300
"""The blocks of prompt after which the process is replaced, and the characters in a block.

It keeps about 100 MB for each.
"""
_PASSED = ("PATH", "HOME", "PYTHON", "LD_", "DYLD_", "RAYON_", "CUDA_", "MISTRALRS_", "TMPDIR")


class Engine:
    """A mistral.rs process that holds one model, and is replaced when its cache has grown."""

    def __init__(self, name: str, folder: Path, quantization: str | None) -> None:
        self._name = name
        self._arguments = [str(folder), quantization or ""]
        self._start()

    def stream(self, prompt: Prompt, max_tokens: int) -> Generator[Json]:
        """Yield a reply's pieces, with `text`, `cut` and, at the end, `usage`.

        Close it to stop the writing.
        """
        if self._blocks >= CACHED_BLOCKS or self._process.poll() is not None:
            with self._process:
                self._process.kill()
            self._start()
        self._blocks += 1 + sum(len(text) for _, text in prompt.turns) // BLOCK
        self._say([prompt.turns, prompt.grammar, max_tokens])
        pieces = self._hear()
        try:
            for piece in pieces:  # noqa: UP028 - `yield from` would close it unread.
                yield piece
        except GeneratorExit:
            self._say(None)
            list(pieces)

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *self._arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={key: value for key, value in os.environ.items() if key.startswith(_PASSED)},
            start_new_session=True,  # Ctrl-C is for its parent, whose end ends it.
        )
        self._blocks = 0
        list(self._hear())

    def _say(self, value: Any) -> None:
        assert self._process.stdin
        self._process.stdin.write(json.dumps(value).encode() + b"\n")
        self._process.stdin.flush()

    def _hear(self) -> Iterator[Json]:
        for line in self._process.stdout or ():
            if not (piece := json.loads(line)):
                return
            if error := piece.get("error"):
                too_long = "too long" in error or "maximum" in error
                raise (ContextOverflow if too_long else ModelError)(f"{self._name} failed: {error}")
            yield piece
        raise ModelError(
            f"The process of {self._name} ended with status {self._process.wait()}, as it does if "
            "memory runs out. Free some, and resume."
        )


def _serve(folder: str, quantization: str, output: TextIO) -> None:
    import mistralrs

    def say(**piece: Any) -> None:
        print(json.dumps(piece), file=output, flush=True)

    def fail(error: Exception) -> None:
        say(error=str(error).strip().partition("\n")[0])

    try:
        which: Any = mistralrs.Which.Plain(model_id=folder)
        runner = mistralrs.Runner(which, in_situ_quant=quantization or None, prefix_cache_n=8)
        added = json.loads(Path(folder, "tokenizer.json").read_bytes()).get("added_tokens", [])
    except (ValueError, OSError) as error:
        return fail(error)
    controls = [token["content"] for token in added if token.get("special")]
    say()
    for turns, grammar, max_tokens in filter(None, map(json.loads, sys.stdin)):
        request = mistralrs.ChatCompletionRequest(
            model="default",
            messages=[{"role": role, "content": _inert(text, controls)} for role, text in turns],
            grammar=grammar,
            grammar_type="lark" if grammar else None,
            temperature=0,
            max_tokens=max_tokens,
            enable_thinking=False,
            stream=True,
        )
        try:
            chunk: Any
            for chunk in runner.send_chat_completion_request(request):  # type: ignore[union-attr]
                choice = chunk.choices[0]
                used = chunk.usage
                usage = used and (used.prompt_tokens, used.completion_tokens)
                cut = choice.finish_reason not in (None, "stop", "tool_calls")
                say(text=choice.delta.content or "", cut=cut, usage=usage)
                if select.select([sys.stdin], [], [], 0)[0]:  # Its parent has heard enough.
                    break
            say()
        except ValueError as error:
            fail(error)


def _inert(text: str, controls: list[str]) -> str:
    """Break up any control token that a text spells.

    It would otherwise end its turn and forge another.
    """
    for token in controls:
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return text


if __name__ == "__main__":
    os.environ["RUST_LOG"] = "error"
    with suppress(BrokenPipeError), open(os.dup(1), "w") as lines:
        os.dup2(2, 1)  # Its log would go to standard output.
        _serve(sys.argv[1], sys.argv[2], lines)
