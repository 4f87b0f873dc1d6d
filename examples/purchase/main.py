"""The same team as a Python program: `python main.py "Buy a desk lamp"`."""

import asyncio
import sys
from pathlib import Path

from tools import find_product, retrieve_iban, submit_payment

from retinue import Agent, Session, Skill

HERE = Path(__file__).parent

pool = [find_product, submit_payment, retrieve_iban]
assistant = Agent(
    "assistant",
    instructions="You are a purchase assistant. To buy a product, first find it with marketplace. "
    "Then pay for it with payment, using the price and currency that were found. Finish by "
    "telling the user what was bought and what it cost.",
    tools=[
        Skill.load(HERE / "skills/marketplace").as_agent(tools=pool),
        Skill.load(HERE / "skills/payment").as_agent(tools=pool),
    ],
)


async def main(prompt: str) -> None:
    session = Session(assistant)
    result = await session.send(prompt)
    while result.pending:
        request = result.pending[0]
        if input(f"{request.tool} {request.arguments}\nApprove? [y/N] ").lower() == "y":
            result = await session.approve(request.id)
        else:
            result = await session.deny(request.id)
    print(result.output or result.error)


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or "Buy a desk lamp"))
