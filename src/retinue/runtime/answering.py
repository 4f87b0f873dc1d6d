"""An agent's answer, once the turn hooks have had their say."""

from typing import Any

from retinue.errors import RetinueError, ToolError
from retinue.events import AnswerReplaced, Outcome
from retinue.messages import as_text, json_copy
from retinue.runtime.frame import Frame
from retinue.runtime.run import Stalled
from retinue.runtime.settling import holds_requests

WITHHELD = "[This answer was withheld.]"


def keep_answer(frame: Frame, outcome: Any) -> Outcome:
    """Keep the answer as the hooks have left it, in the thread and under `output_key`."""
    if not isinstance(outcome, Outcome):
        raise TypeError(f"a hook returned {type(outcome).__name__}, not an Outcome")
    refuse_to_end(frame, outcome)
    agent = frame.agent
    answer = frame.answer
    if outcome.command or (outcome.speaker and answer is None):
        return outcome
    is_own = answer is not None and outcome.value == answer.value
    if agent.output and outcome.status == "done" and not is_own:
        try:
            agent.output.load(outcome.value)
        except ToolError as error:
            unfit = f"A hook gave that in place of a result of {agent.name} ({error})."
            raise ToolError(f"{outcome.text} {unfit}") from None
    if is_own and outcome.status in ("done", "limited"):
        _show(frame, None)
    else:
        _show(frame, as_text(outcome.value) if outcome.status == "done" else WITHHELD)
    if agent.output_key and outcome.status == "done":
        frame.begin_stage("")
        frame.state[agent.output_key] = json_copy(outcome.value)
        frame.checkpoint(is_repeat=False)
    return outcome


def refuse_to_end(frame: Frame, ending: Outcome | ToolError) -> None:
    """Stall a turn that a hook would end while requests below it are open."""
    if isinstance(ending, Stalled) or (isinstance(ending, Outcome) and ending.speaker):
        return
    if frame.run.history.unfinished_in(frame.record) and holds_requests(frame):
        said = ending.text if isinstance(ending, Outcome) else str(ending)
        raise RetinueError(f"A hook ended the turn of {frame.agent.name} while it waited: {said}")


def withhold_answer(frame: Frame) -> None:
    """Replace the answer in the thread with a placeholder, after a hook has raised on it."""
    _show(frame, WITHHELD)


def _show(frame: Frame, text: str | None) -> None:
    """Put this text in the thread in place of the answer. None restores the model's own."""
    reply = frame.progress.answer
    replacement = frame.progress.replacement
    if frame.answer and reply and text != replacement and not frame.is_stopped:
        frame.run.record(AnswerReplaced(reply.text if text is None else text, path=frame.path))
