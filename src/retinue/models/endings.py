"""How a reply ended, from the many words that servers have for it."""

from collections.abc import Sequence
from typing import Literal

from retinue.messages import ToolCall, json_object

Stop = Literal["end", "length", "refusal"]

_FINISHED = {
    "stop", "stop_sequence", "stop_word", "eos", "eos_token", "end", "end_turn", "normal",
    "complete", "completed", "finished", "tool_call", "tool_calls", "tool_use", "function_call",
}  # fmt: skip
_REFUSED = {
    "refusal", "content_filter", "content_filtered", "guardrail_intervened", "sensitive", "safety",
    "recitation", "blocklist", "prohibited_content", "spii", "error_toxic",
}  # fmt: skip
_UNSAID = {"", "null", "none", "unknown"}


def stop_of(reason: str | None, calls: Sequence[ToolCall] = ()) -> Stop:
    """Turn a server's finish reason into a `Stop`.

    Any word that is not known to mean finished or refused means cut off. With no word at all, only
    the last call's arguments can show that the reply is unfinished.
    """
    word = (reason or "").lower()
    if word in _UNSAID:
        return "length" if calls and not is_whole(calls[-1].arguments) else "end"
    return "end" if word in _FINISHED else "refusal" if word in _REFUSED else "length"


def is_whole(arguments: str) -> bool:
    return arguments.rstrip().endswith("}") and json_object(arguments) is not None
