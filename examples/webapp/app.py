"""The purchase assistant inside your own service: `uvicorn app:app --workers 2`.

$SHOP_USERS is a JSON object that maps each user's bearer token to their `name` and `iban`.
"""

import json
import os
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from retinue import Agent, Context, Session, ToolError, tool
from retinue.errors import RequestError, UnknownSession
from retinue.host import Host

PRICES = {"desk lamp": 24.9, "notebook": 4.2}


@dataclass
class User:
    name: str
    iban: str


USERS = {token: User(**user) for token, user in json.loads(os.environ["SHOP_USERS"]).items()}


@tool(read_only=True)
def catalogue() -> dict[str, float]:
    """List the products and their prices."""
    return PRICES


@tool(approval=True, once=True)
def pay(ctx: Context, product: str) -> str:
    """Buy a product from the user's own account."""
    if product not in PRICES:
        raise ToolError(f"The catalogue has no {product}.")
    with open("ledger.jsonl", "a") as ledger:
        print(json.dumps({"product": product, "iban": ctx.deps.iban}), file=ledger)
    return f"Paid {PRICES[product]:.2f} EUR."


assistant = Agent("shop", "You are a purchase assistant.", tools=[catalogue, pay])


def session_of(user, id):
    return Session(assistant, id=id, store="shop.sqlite", owner=user.name, deps=user)


def reopen(info):
    user = next((user for user in USERS.values() if user.name == info.owner), None)
    return user and session_of(user, info.id)


host = Host(reopen, "shop.sqlite")


@asynccontextmanager
async def lifespan(app):
    async with host:
        yield


def signed_in(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
    if given.credentials not in USERS:
        raise HTTPException(401)
    return USERS[given.credentials]


app = FastAPI(lifespan=lifespan)
Me = Annotated[User, Depends(signed_in)]
app.add_exception_handler(UnknownSession, lambda _, error: JSONResponse(str(error), 404))
app.add_exception_handler(RequestError, lambda _, error: JSONResponse(str(error), 409))


@app.post("/orders", status_code=202)
async def order(
    me: Me, prompt: Annotated[str, Body(embed=True)], idempotency_key: Annotated[str, Header()]
):
    session = session_of(me, f"{me.name}:{idempotency_key}")
    await host.start(session, session.send(prompt, key=idempotency_key))
    return {"order": session.id}


@app.get("/orders/{id}")
async def show(me: Me, id: str):
    result = await (await host.open(id, owner=me.name)).result()
    return {"output": result.output}


@app.get("/inbox")
async def inbox(me: Me):
    waiting = await host.requests(owner=me.name)
    return [{"order": info.id, "request": r.id, "arguments": r.arguments} for info, r in waiting]


@app.post("/orders/{id}/approve/{request}", status_code=202)
async def approve(me: Me, id: str, request: str):
    session = await host.open(id, owner=me.name)
    await host.start(session, session.approve(request))
