"""A session's workflow, which only schedules. All that a session is stays in the journal."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from retinue.session.pool import SIGNAL, WORKFLOW

ADVANCE = "retinue.advance"
HEARTBEAT_TIMEOUT = timedelta(seconds=4)
HISTORY = 200
"""Events after which a workflow continues as new."""


@workflow.defn(name=WORKFLOW, sandboxed=False)
class SessionWorkflow:
    """The Temporal workflow that has a worker advance one session.

    It ends when the session is at rest, and a signal starts it again under the same id.
    """

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=SIGNAL)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, session: str) -> None:
        while True:
            self._woken = False
            await workflow.execute_activity(
                ADVANCE,
                session,
                start_to_close_timeout=timedelta(days=30),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=RetryPolicy(
                    timedelta(seconds=0.25), maximum_interval=timedelta(seconds=10)
                ),
            )
            if not self._woken:
                return
            if workflow.info().get_current_history_length() > HISTORY:
                workflow.continue_as_new(session)
