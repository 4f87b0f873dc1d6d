from retinue import ToolError, tool

PRICES = {
    "kettle": (32.5, "EUR"),
    "backpack": (54.0, "GBP"),
    "umbrella": (12.99, "USD"),
    "toaster": (41.2, "EUR"),
    "yoga mat": (18.75, "EUR"),
    "headphones": (89.9, "USD"),
    "frying pan": (27.4, "GBP"),
}


@tool(read_only=True)
def find_product(name: str) -> dict:
    """Look a product up in the catalogue."""
    for product, (price, currency) in PRICES.items():
        if product in name.lower():
            return {"product": product, "price": price, "currency": currency}
    raise ToolError(f"The catalogue has no {name}.")


@tool(approval=True)
def submit_payment(product: str, price: float, currency: str) -> str:
    """Pay for a product."""
    return f"Paid {price:.2f} {currency} for the {product}."
