"""The shop's tools. Payments are appended to ledger.jsonl, or to $PURCHASE_LEDGER."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from retinue import ToolError, tool


@dataclass
class Product:
    name: str
    price: float
    currency: str


CATALOGUE = [
    Product("desk lamp", 24.9, "EUR"),
    Product("light bulb", 3.5, "EUR"),
    Product("office chair", 149.0, "EUR"),
    Product("notebook", 4.2, "EUR"),
    Product("coffee mug", 8.75, "EUR"),
    Product("wireless keyboard", 39.99, "EUR"),
]


@tool(name="find-product", read_only=True)
def find_product(name: str) -> Product:
    """Look a product up in the catalogue."""

    def shared_words(product: Product) -> int:
        return sum(word in name.lower() for word in product.name.split())

    best = max(CATALOGUE, key=shared_words)
    if not shared_words(best):
        raise ToolError(f"The catalogue has no {name}.")
    return best


@tool(name="retrieve-iban", read_only=True)
def retrieve_iban() -> str:
    """Get the IBAN that is saved for the user."""
    return "GB82WEST12345698765432"


@tool(name="submit-payment", approval=True, once=True)
def submit_payment(product: str, price: float, currency: str, iban: str) -> str:
    """Pay for a product from the account with this IBAN."""
    ledger = Path(os.environ.get("PURCHASE_LEDGER") or Path(__file__).with_name("ledger.jsonl"))
    with ledger.open("a") as file:
        payment = {"product": product, "price": price, "currency": currency, "iban": iban}
        print(json.dumps(payment), file=file)
    return f"Paid {price:.2f} {currency} for the {product}."
