"""Storing session state. It is a plain dict, so changes are found by comparing."""

from msgspec.json import decode, encode

from retinue.errors import ToolError
from retinue.events import StateChanged
from retinue.messages import Json
from retinue.runtime.run import Run


def save_state(run: Run, path: str) -> None:
    """Store what changed. A value that JSON cannot hold is undone, and raises `ToolError`."""
    from retinue.runtime.schema import to_json

    state, stored = run.history.state, run.history.stored_state
    changed: Json = {}
    unfit = []
    for key, value in list(state.items()):
        try:
            if not isinstance(key, str):
                raise ValueError(key)
            plain = to_json(value)
        except ValueError:
            unfit.append(key)
            if key in stored:
                state[key] = decode(stored[key])
            else:
                del state[key]
        else:
            if encode(plain) != stored.get(key):
                changed[key] = plain
    removed = tuple(key for key in stored if key not in state)
    if changed or removed:
        run.record(StateChanged(changed, removed, path=path))
    if unfit:
        raise ToolError(
            f"It ran to its end, but the state under {unfit[0]!r} was not kept: state holds "
            "JSON data under string keys."
        )
