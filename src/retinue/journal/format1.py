"""Events of format 1 that later formats spell otherwise. They are converted as they are read."""

from typing import Any

from msgspec.structs import replace

from retinue.events import CallFinished, Claimed, Event, Marked, SlotSet


def upgraded(event: Event) -> Event:
    if type(event) is Marked:
        slot, key, value = _from_mark(event)
        return SlotSet(slot, key, value, path=event.path, seq=event.seq, time=event.time)
    if type(event) is Claimed:
        slot, key, value = _from_claim(event)
        return SlotSet(slot, key, value, "turn", path=event.path, seq=event.seq, time=event.time)
    if type(event) is CallFinished and event.outcome.shown and not event.outcome.footer:
        shown = event.outcome.shown
        footer = (
            f"[Cut at {shown} of {len(event.outcome.text)} characters. "
            f'For more, call read_output with call="{event.path}" and offset={shown}.]'
        )
        return replace(event, outcome=replace(event.outcome, footer=footer))
    return event


def _from_mark(event: Marked) -> tuple[str, str, Any]:
    name, _, key = event.key.partition(":")
    match name:
        case "todos":
            return "pinned", "todos", ["Your to-do list", event.value]
        case "kept":
            return "pinned", f"skill {key}", ["This skill is still active", event.value]
        case "overflow":
            return "paging", "read_output", True
        case "worktree":
            return name, key, event.value.split()
        case "file":
            version, *gaps = event.value.split(",")
            return name, key, [version, [list(map(int, gap.split("-"))) for gap in gaps]]
    return name, key, event.value or event.path


def _from_claim(event: Claimed) -> tuple[str, str, Any]:
    name, _, loop = event.key.partition(":")
    if name != "exit":
        return "once", event.key, event.path
    step = event.path.removeprefix(loop).split("/")[1]
    return name, loop, int(step.rpartition("@")[2])
