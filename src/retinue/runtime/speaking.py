"""Sharing the main thread among open turns, of which one at a time may add to it."""

from retinue.events import CallDeferred
from retinue.runtime.frame import Frame
from retinue.runtime.history.records import CallRecord
from retinue.runtime.run import Run

_NEEDS = {
    "approval": "approve {}",
    "question": "answer a question from {}",
    "unknown-outcome": "say whether {} took effect, which is unknown",
}


async def await_thread(frame: Frame) -> None:
    """Return once this agent's call may add to its thread."""
    run = frame.run
    turn = frame.record
    while turn.parent is None and run.speaker is not turn:
        if asked := _own_request(run, turn):  # It could do nothing with the thread yet.
            await frame.wait(asked)
            continue
        run.next_speakers.append(turn)
        run.notify()
        try:
            await frame.wait(f"thread {turn.path}")
        finally:
            if turn in run.next_speakers:
                run.next_speakers.remove(turn)


def pass_thread(run: Run) -> None:
    """Give the thread to the turn that has waited longest, unless its speaker can go on."""
    group = run.speaker and run.groups.get(run.speaker)
    if run.next_speakers and not (group and group.busy):
        free_thread(run)
        run.speaker = run.next_speakers.pop(0)
        run.wake(f"thread {run.speaker.path}")


def free_thread(run: Run) -> None:
    """Take the main thread from its speaker.

    That turn stays open, and its waiting calls become tasks.
    """
    history = run.history
    turn = run.speaker
    run.speaker = None
    if not (turn and turn.progress):
        return
    progress = turn.progress
    if turn.brief and (progress.unanswered or progress.due or _own_request(run, turn)):
        run.leave(turn)  # It was in the middle of a step, on a thread that is about to change.
        if history.pending_in(turn) and not any(task.root is turn for task in run.groups):
            run.resting.add(turn)
    for call in progress.steps[-1] if progress.unanswered else ():
        if not (call.outcome or call.background):
            task_id = f"t{history.tasks + 1}"
            run.record(CallDeferred(task_id, _placeholder(run, call, task_id), path=call.path))


def _own_request(run: Run, turn: CallRecord) -> str | None:
    return next((one.id for one in run.history.pending.values() if one.path == turn.path), None)


def _placeholder(run: Run, call: CallRecord, task_id: str) -> str:
    named = (call.arguments or {}).get("task_id") if call.tool == "TaskOutput" else None
    if awaited := run.history.main.tasks.get(str(named)):
        return f"No result yet. {what_it_needs(run, awaited)}"
    return f"task_id: {task_id}\nNo result yet. {what_it_needs(run, call, 'It')}"


def what_it_needs(run: Run, task: CallRecord, subject: str = "") -> str:
    """Describe for a model what an unfinished call waits for, and what to do about it."""
    requests = run.history.pending_in(task)
    wanted = ", and to ".join(dict.fromkeys(_NEEDS[one.kind].format(one.tool) for one in requests))
    subject = subject or f"Task {task.task_id}"
    if wanted:
        text = f"{subject} waits for a person to {wanted}."
    elif task in run.history.stalls:
        text = f"{subject} has stopped, and goes on if the session is resumed."
    else:
        text = f"{subject} is under way."
    text += " Its outcome will come to you as a notice, so do not repeat it or wait for it."
    if all(one.kind != "unknown-outcome" for one in requests):
        text += " If the user no longer wants it, withdraw it with TaskStop."
    return text
