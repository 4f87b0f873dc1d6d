"""What stands between a case and the real world: its fakes, consent and recorded replies."""

from collections import Counter
from copy import copy
from typing import Any

from retinue.errors import ModelError, ToolError
from retinue.evals.cases import Case, Fake, Step
from retinue.events import Outcome, Request
from retinue.messages import Json, Reply, ToolCall, Usage, as_text
from retinue.models import Model, ModelRequest, Sink
from retinue.permissions.governed import DeclaresAccess
from retinue.runtime.context import Context
from retinue.runtime.extension import Call, Hook, NextCall, NextRequest, Tool
from retinue.runtime.frame import frame_of


class Stage(Hook):
    """A hook that applies a case's fakes, approvals and denials.

    A call that can change anything runs only if the case names it, whatever the rules allow.
    """

    def __init__(self, case: Case) -> None:
        self._case = case
        self._consented: set[str] = set()
        self._fakes: dict[str, Fake] = {}
        self.effects: dict[str, tuple[str, Json]] = {}
        """Every call that tried to change something, run or not, by path."""

    def consents(self, request: Request) -> bool:
        return request.path in self._consented

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        tool = call.tool
        case = self._case
        if tool.relayed and ctx.path.rpartition("/")[0] in self._consented:
            return await proceed(ctx, call)
        _ = call.values  # A call that does not fit gets its usual error, and was never an attempt.
        if _changes(tool):
            self.effects[ctx.path] = tool.name, call.arguments
        if any(pattern.matches(tool.name, call.arguments) for pattern in case.deny):
            return Outcome(status="denied", note="Not run: the approver denied this call.")
        if fake := self._fake_for(ctx.path, call):
            call = Call(_faked(tool, fake), call.arguments, call.advice)
        if not fake and _leaves_workspace(ctx, call):
            return Outcome(status="denied", note="Not run: that is outside the working folder.")
        if fake or any(pattern.matches(tool.name, call.arguments) for pattern in case.approve):
            self._consented.add(ctx.path)
        elif _changes(tool):
            return Outcome(status="denied", note="Not run: the user did not approve this call.")
        return await proceed(ctx, call)

    def _fake_for(self, path: str, call: Call) -> Fake | None:
        """Choose the fake for a call, if any fits.

        Fakes that are alike are used in order, and the last of them from then on.
        """
        fitting = [fake for fake in self._case.fake if fake.matches(call.tool.name, call.arguments)]
        if fitting and path not in self._fakes:
            fitting.sort(key=lambda fake: -len(fake.arguments))  # The closest fit comes first.
            alike = [fake for fake in fitting if fake.arguments == fitting[0].arguments]
            used = sum(any(one is fake for fake in alike) for one in self._fakes.values())
            self._fakes[path] = alike[min(used, len(alike) - 1)]
        return self._fakes.get(path)


def _changes(tool: Tool) -> bool:
    return not tool.read_only and (tool.kind in ("read", "effect") or tool.changes)


def _leaves_workspace(ctx: Context, call: Call) -> bool:
    """Whether a call would edit a file outside the workspace.

    To name Write is to let it work in the scratch folder, not wherever a model may point it.
    """
    accesses = call.tool.accesses(ctx, call.values) if isinstance(call.tool, DeclaresAccess) else ()
    return any(access.kind == "edit" and not access.inside for access in accesses)


def _faked(tool: Tool, fake: Fake) -> Tool:
    """Copy a tool with a fake for its body.

    Nothing else differs, so rules, approval and guards treat it as they would the real one.
    """

    async def run(ctx: Context, values: Any) -> Outcome:
        if fake.error is not None:
            raise ToolError(fake.error)
        return Outcome(fake.result)

    double = copy(tool)
    vars(double)["run"] = run
    return double


class Recorded(Model):
    """A model that gives one reply from a recording."""

    name = "local:replay"

    def __init__(self, step: Step | None = None, label: str = "") -> None:
        self._step = step
        self._label = label

    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        if self._step is None:
            raise ModelError(f"The recording has no more replies for {self._label}.")
        calls = tuple(
            ToolCall(f"{self._label}-{number}", call.tool, as_text(call.arguments))
            for number, call in enumerate(self._step.calls)
        )
        return Reply(self._step.text, calls, usage=Usage(1), model=self.name)


class Replay(Hook):
    """A hook that answers each model request from a case's recorded replies."""

    def __init__(self, replies: dict[str, list[Step]]) -> None:
        self._replies = replies
        self._given = Counter[str]()
        self.overrun: list[str] = []
        """The paths that asked for a reply which was never recorded."""

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        steps = self._replies.get(ctx.path, [])
        number = self._given[ctx.path]
        if request.aside:
            frame_of(ctx).model = Recorded(Step("(A summary, which is not recorded.)"))
        elif number < len(steps):
            self._given[ctx.path] += 1
            frame_of(ctx).model = Recorded(steps[number], f"{ctx.path}:{number}")
        else:
            self.overrun.append(ctx.path)
            frame_of(ctx).model = Recorded(None, ctx.path)
        return await proceed(ctx, request)
