"""What a model writes is not read as something that it did not mean."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import IntEnum
from typing import Annotated, Any, Literal, TypedDict

import pytest
from pydantic import BaseModel, Field
from support.agents import payer

from retinue import Agent, Session, tool
from retinue.errors import InvalidAnswer
from retinue.testing import call


class Flight(BaseModel):
    number: str
    day: date


class NoFlightFound(BaseModel):
    pass


class Excuse(BaseModel):
    reason: str = "none"


@dataclass
class Train:
    number: str
    day: date


@dataclass
class NoTrain:
    pass


class Bus(TypedDict):
    number: str
    day: date


class NoBus(TypedDict, total=False):
    reason: str


class Numbered(BaseModel):
    number: str


class Trip(BaseModel):
    legs: dict[str, list[Flight | NoFlightFound | None]]
    onward: Trip | None = None


class Found(BaseModel):
    kind: Literal["found"]
    number: str
    day: date


class Missing(BaseModel):
    kind: Literal["missing"]


class Renamed(BaseModel):
    number: str = Field(validation_alias="flightNumber")


class Size(IntEnum):
    SMALL = 1


class Item(BaseModel):
    price: float = Field(alias="unitPrice")
    gift: bool = False


class Switch(BaseModel):
    value: bool
    name: str


class Dial(BaseModel):
    value: float


GOOD, BAD = {"number": "X1", "day": "2030-01-02"}, {"number": "X1", "day": "soon"}
FLIGHT = Flight(**GOOD)


async def answered(server, output, text):
    """The result if the first answer is taken; else what the model is told."""
    server.scripts[""] = lambda _: text
    result = await Session(Agent("main", output=output)).send("go")
    return result.output if len(server.requests) == 1 else server.requests[1].prompts[-1]


async def called(server, annotation, value):
    """What the tool got; else what the model is told."""
    got = []

    def take(value):
        got.append(value)

    take.__annotations__["value"] = annotation
    server.scripts[""] = [call("take", value=value), lambda seen: seen.results[0]]
    result = await Session(Agent("main", tools=[tool(take)])).send("go")
    return got[0] if got else result.output


MISREAD = [
    (Flight | NoFlightFound, BAD, "day: Input should be a valid date"),
    (NoFlightFound | Flight, {"number": "X1"}, "day: Field required"),
    (Flight | Excuse, BAD, "valid date"),
    (Flight | Excuse, BAD | {"reason": "cheapest"}, "valid date"),
    (Flight | Numbered, BAD, "valid date"),
    (Flight | NoFlightFound, {"flight": GOOD}, "number: Field required"),
    (Train | NoTrain, BAD, "valid date"),
    (Bus | NoBus, BAD, "valid date"),
    (list[Flight | NoFlightFound], [GOOD, {}, BAD], "2.Flight.day"),
    (list[Flight] | list[NoFlightFound], [BAD], "valid date"),
    (tuple[int, Flight | NoFlightFound], [1, BAD], "valid date"),
    (Trip, {"legs": {}, "onward": {"legs": {"out": [None, BAD]}}}, "valid date"),
    (Flight | str, BAD, "valid date"),
    (Flight | str, {"other": 1}, "Field required"),
    (Flight | list[str], BAD | {"tags": []}, "valid date"),
    (float, True, "not true"),
    (int | None, False, "not false"),
    (Decimal, True, "Decimal"),
    (Size, True, ""),
    (Literal[1, 2], True, ""),
    (Annotated[int, Field(ge=0)], True, "not true"),
    (list[float] | str, [True], "not true"),
    (set[int], [3, True], "not true"),
    (tuple[bool, int], [True, True], "1: Input should be a number"),
    (list[float] | list[bool], [True, 2.5], "not true"),
    (dict[str, list[Item]], {"a": [{"unitPrice": True}]}, "a.0.unitPrice: Input should be a num"),
    (Switch | Dial, {"value": True}, "not true"),
]
MEANT = [
    (Flight | NoFlightFound, {}, NoFlightFound()),
    (Flight | NoFlightFound, GOOD | {"airline": "Y"}, FLIGHT),
    (Flight | Excuse, GOOD | {"reason": "cheapest"}, FLIGHT),
    (Flight | Excuse, {"reason": "full", "sorry": True}, Excuse(reason="full")),
    (Flight | Numbered, {"number": "X1", "airline": "Y"}, Numbered(number="X1")),
    (list[Flight | NoFlightFound], [GOOD | {"airline": "Y"}, {}], [FLIGHT, NoFlightFound()]),
    (Found | Missing, {"kind": "missing", "day": "soon"}, Missing(kind="missing")),
    (Excuse | None, {"sorry": True}, Excuse()),
    (Flight | str, "None today", "None today"),
    (float, "5", 5.0),
    (int | bool, True, True),
    (list[float] | list[bool], [True], [True]),
    (dict[str, Any] | float, {"a": True}, {"a": True}),
    (Item, {"unitPrice": "5", "gift": True, "new": False}, Item(unitPrice=5, gift=True)),
    (Switch | Dial, {"value": True, "name": "true"}, Switch(value=True, name="true")),
]


@pytest.mark.parametrize(("annotation", "written", "told"), MISREAD)
async def test_a_result_that_would_be_misread_is_sent_back(server, annotation, written, told):
    said = str(await answered(server, annotation, json.dumps(written)))
    assert "does not fit the schema" in said and told in said


@pytest.mark.parametrize(("annotation", "written", "told"), MISREAD)
async def test_an_argument_that_would_be_misread_is_sent_back(server, annotation, written, told):
    said = str(await called(server, annotation, written))
    assert "do not fit take" in said and told in said


@pytest.mark.parametrize(("annotation", "written", "value"), MEANT)
async def test_a_result_that_is_plain_is_taken(server, annotation, written, value):
    assert repr(await answered(server, annotation, json.dumps(written))) == repr(value)


@pytest.mark.parametrize(("annotation", "written", "value"), MEANT)
async def test_an_argument_that_is_plain_is_taken(server, annotation, written, value):
    assert repr(await called(server, annotation, written)) == repr(value)


async def test_a_key_that_a_dump_spells_otherwise_is_not_taken_for_dropped(server):
    got = await called(server, Renamed | NoFlightFound, {"flightNumber": "X1"})
    assert got == Renamed(flightNumber="X1")


@pytest.mark.parametrize(
    "text",
    [
        f"```json\n{json.dumps(BAD)}\n```",
        f"Here it is: {json.dumps(BAD)}",
        '{"number": "X1", "day": ',
        "{'number': 'X1', 'day': 'soon'}",
    ],
)
async def test_a_broken_object_is_not_taken_for_text(server, text):
    assert "does not fit the schema" in await answered(server, Flight | str, text)


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (Flight | str, "No flight that day: see [1] or {this}.", None),
        (Flight | str, f"Here it is: {json.dumps(GOOD)}", FLIGHT),
        (list[Flight] | NoFlightFound, f"Here: {json.dumps([GOOD])}", [FLIGHT]),
        (list[int], '{"items": [1]}', [1]),
    ],
)
async def test_an_answer_is_still_found_in_its_wrapping(server, output, text, value):
    assert await answered(server, output, text) == (value or text)


async def test_an_edit_cannot_make_true_a_price(server):
    server.scripts[""] = [call("pay", price=2), "paid"]
    session = Session(Agent("main", tools=[payer(log := [])]))
    await session.send("go")
    with pytest.raises(InvalidAnswer, match="price: Input should be a number, not true"):
        await session.approve(arguments={"price": True})
    await session.approve(arguments={"price": "5"})
    assert log == [5]


async def test_the_comparison_does_not_use_up_an_iterable(server):
    assert list(await called(server, Iterable[int | bool], [2, True])) == [2, True]
