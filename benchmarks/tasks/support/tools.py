from retinue import ToolError, tool

ORDERS = {
    "48213": ("delivered", 59.9),
    "50877": ("delivered", 120.0),
    "51364": ("in transit", 18.5),
    "52940": ("delivered", 74.25),
    "53712": ("being packed", 33.0),
    "54406": ("delivered", 9.99),
}


@tool(read_only=True)
def get_order(order_number: str) -> dict:
    """Get an order's status and total."""
    if (number := order_number.lstrip("#")) not in ORDERS:
        raise ToolError(f"There is no order {order_number}.")
    status, total = ORDERS[number]
    return {"order_number": number, "status": status, "total": total}


@tool(approval=True)
def issue_refund(order_number: str, amount: float) -> str:
    """Refund an amount of an order."""
    return f"Refunded {amount:.2f} for order {order_number}."


@tool
def open_ticket(summary: str) -> str:
    """Open a ticket for the engineers."""
    return "Opened ticket T-204."
