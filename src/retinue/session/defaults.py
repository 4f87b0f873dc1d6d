"""The hooks that every session gets, in their order. `docs/architecture.md` gives the reasons."""

import sys
from functools import cache
from importlib import import_module

from retinue.delegation.transfer import TransferLoop, TransferView
from retinue.hooks.budget import Budget
from retinue.hooks.compaction import Compaction
from retinue.hooks.max_turns import MaxTurns
from retinue.hooks.paging import Paging
from retinue.hooks.refusals import Refusals
from retinue.hooks.repeats import Repeats
from retinue.hooks.small_models import SmallModels
from retinue.hooks.twins import Joins, Once
from retinue.permissions.approval import Approval
from retinue.runtime.agent import run_agent
from retinue.runtime.calls import run_tool
from retinue.runtime.chain import Chain, Ends
from retinue.runtime.handing import call_turn_hook
from retinue.runtime.model_call import call_model


def default_hooks() -> Chain:
    """The chain to which a session adds its users' hooks, between the outer ones and the guards."""
    return _chain(_is_traced())


def _is_traced() -> bool:
    return "opentelemetry.trace" in sys.modules and import_module("retinue.hooks.tracing").is_on()


@cache
def _chain(traced: bool) -> Chain:
    tracing = [import_module("retinue.hooks.tracing").Tracing()] if traced else []
    guards = (
        TransferView(),
        Budget(),
        *tracing,
        MaxTurns(),
        Repeats(),
        Once(),
        Approval(),
        Paging(),
        SmallModels(),
    )
    return Chain(
        (TransferLoop(), Refusals(), Compaction(), Joins()),
        guards,
        Ends(run_agent, call_model, run_tool, call_turn_hook),
    )
