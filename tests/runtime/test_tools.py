import asyncio
import functools
import sys
import threading
import time
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from support.agents import echo, results, scripted
from support.apis import LEGAL

import retinue
from retinue import Agent, Context, Session, ToolError, flow, tool
from retinue.errors import ConfigError
from retinue.messages import ToolCall
from retinue.testing import call


class Address(BaseModel):
    city: str


@dataclass
class Parcel:
    to: Address
    due: date


async def outcome(function, *calls, **options):
    agent = scripted("main", list(calls), echo, tools=[function], strict=False)
    return (await Session(agent, **options).send("go")).output


@pytest.mark.parametrize(
    "notes",
    [
        "Args:\n    city: Where to.",
        ":param city: Where to.",
        "Parameters\n----------\ncity : str\n    Where to.",
    ],
)
def test_the_schema_comes_from_annotations_and_docstring(notes):
    def ship(
        ctx: Context,
        city: str,
        kilos: Annotated[int, Field(gt=0)],
        by: Literal["air", "sea"] = "sea",
    ): ...

    ship.__doc__ = f"Send a parcel.\n\n{notes}"
    shipping = tool(ship)
    assert shipping.description == "Send a parcel."
    assert shipping.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["city", "kilos"],
        "properties": {
            "city": {"type": "string", "description": "Where to."},
            "kilos": {"type": "integer", "exclusiveMinimum": 0},
            "by": {"type": "string", "enum": ["air", "sea"], "default": "sea"},
        },
    }


async def test_models_and_dataclasses_go_in_and_out():
    def forward(parcel: Parcel) -> Parcel:
        return Parcel(Address(city=parcel.to.city.upper()), parcel.due.replace(day=9))

    given = call("forward", parcel={"to": {"city": "oslo"}, "due": "2027-01-02"})
    assert await outcome(forward, given) == '{"to":{"city":"OSLO"},"due":"2027-01-09"}'


async def test_any_parameter_name_and_default_will_do():
    def odd(schema: str, _id: int, model_config: str = Field("d", description="D.")):
        return [schema, _id, model_config]

    assert await outcome(odd, call("odd", schema=7, _id="1")) == '["7",1,"d"]'


async def test_methods_partials_and_callable_objects_are_tools():
    class Shop:
        rate = 2

        @tool(read_only=True)
        def price(self, n: int) -> int:
            return n * self.rate

        async def __call__(self, n: int) -> int:
            return -n

    def add(n: int, secret: int) -> int:
        return n + secret

    assert await outcome(Shop().price, call("price", n=4)) == "8"
    assert await outcome(Shop(), call("Shop", n=4)) == "-4"
    assert await outcome(functools.partial(add, secret=1), call("add", n=4)) == "5"
    assert "Extra" in await outcome(functools.partial(add, secret=1), call("add", n=4, secret=9))


async def test_a_tool_gets_the_context_and_deps():
    def where(ctx: Context[dict]) -> str:
        return f"{ctx.deps['db']} {ctx.session} {ctx.path} {ctx.agent.name}"

    found = await outcome(where, call("where"), deps={"db": "pg"}, id="s1")
    assert found == "pg s1 turn.1/where.1 main"


async def test_blocking_calls_run_side_by_side_and_results_keep_call_order():
    barrier = threading.Barrier(40, timeout=20)

    def meet(n: int) -> int:
        barrier.wait()
        time.sleep((40 - n) / 1000)
        return n

    found = await outcome(meet, *(call("meet", n=n) for n in range(40)))
    assert found == " | ".join(map(str, range(40)))


async def test_a_timeout_is_truthful_about_effects():
    def hang() -> None:
        time.sleep(30)

    assert await outcome(tool(timeout=0.05, read_only=True)(hang), call("hang")) == (
        "hang timed out after 0.05 s."
    )
    assert "may have taken effect" in await outcome(tool(timeout=0.05)(hang), call("hang"))


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(
    ("error", "told"),
    [
        (ToolError("No stock."), "No stock."),
        (KeyError("x"), "KeyError: 'x'"),
        (TimeoutError(), "TimeoutError"),
        (SystemExit(3), "SystemExit"),
        (asyncio.CancelledError(), "CancelledError"),
        (StopIteration(), "StopIteration"),
    ],
)
async def test_whatever_a_tool_raises_becomes_an_error_result(error, told, blocking):
    def fail():
        raise error

    async def fail_later():
        raise error

    assert told in await outcome(tool(name="f")(fail if blocking else fail_later), call("f"))


@pytest.mark.parametrize(
    ("value", "told"),
    [(object(), "ran to its end"), ("a\udc80", "a?"), (None, "Done."), (float("nan"), "NaN")],
)
async def test_odd_results(value, told):
    assert told in await outcome(tool(name="f")(lambda: value), call("f"))


async def test_bad_calls_get_errors_that_the_model_can_correct():
    def double(n: float) -> float:
        return n * 2

    agent = scripted(
        "main",
        call("doubel", n=1),
        ToolCall("", "double", '{"n": '),
        call("double", n="nan"),
        call("double", n=2),
        "4",
        tools=[double],
        strict=False,
    )
    assert (await Session(agent).send("go")).status == "done"
    unknown, cut, invalid, good = results(agent.model.requests[-1])
    assert "Did you mean double?" in unknown
    assert "not a complete JSON object" in cut
    assert "n: Input should be a finite number" in invalid
    assert good == "4.0"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sets(st.text(min_size=1, max_size=80) | st.sampled_from(["a.b", "a b", "a_b"]), max_size=6)
)
def test_any_names_are_mapped_to_legal_ones_and_back(names):
    tools = [tool(name=name)(lambda n=n: n) for n, name in enumerate(names)]

    def call_each(request):
        assert all(LEGAL.fullmatch(spec.name) for spec in request.tools)
        return [call(spec.name) for spec in request.tools]

    result = retinue.run(scripted("main", call_each, echo, tools=tools), "go", store=":memory:")
    assert result.output == " | ".join(map(str, range(len(names))))


def test_mistakes_in_tools_are_reported_when_the_agent_is_made():
    def opaque(lock: threading.Event): ...

    def unknown(thing: Missing): ...  # noqa: F821

    with pytest.raises(ConfigError, match=r"opaque uses a type that JSON cannot hold.*ctx\.deps"):
        Agent("a", tools=[opaque])
    with pytest.raises(ConfigError, match="'Missing', which its module does not define"):
        Agent("a", tools=[unknown])
    with pytest.raises(ConfigError, match="two tools named 'exit'"):
        Agent("a", tools=[tool(name="exit")(lambda: sys.exit()), tool(name="exit")(lambda: 1)])


async def test_annotations_may_name_what_only_a_type_checker_imports():
    def is_large(ctx: Unimported, amount: int) -> Unimported:  # noqa: F821
        return amount > 5

    @tool(approval=is_large)
    def pay(amount: int) -> Unimported:  # noqa: F821
        return {"paid": amount}

    @flow
    async def job(ctx: Context, task: str):
        return await ctx.call(pay, amount=1)

    assert (await Session(job).send("go")).output == {"paid": 1}

    def file(claim: list[Unimported]) -> None: ...  # noqa: F821

    with pytest.raises(ConfigError, match="annotated with 'Unimported'"):
        await Session(scripted("main", "end", tools=[file])).send("go")
