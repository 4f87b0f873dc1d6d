from retinue import ToolError, tool

FLIGHTS = {
    ("lisbon", "oslo"): ("TP764", 189),
    ("rome", "vienna"): ("OS502", 96),
    ("madrid", "dublin"): ("EI593", 142),
    ("prague", "athens"): ("GQ871", 118),
    ("berlin", "porto"): ("FR339", 77),
    ("warsaw", "paris"): ("LO335", 154),
}


@tool(read_only=True)
def find_flight(origin: str, destination: str) -> dict:
    """Find the flight from one city to another."""
    if not (found := FLIGHTS.get((origin.lower(), destination.lower()))):
        raise ToolError(f"There is no flight from {origin} to {destination}.")
    return {"flight_number": found[0], "fare": found[1], "currency": "EUR"}


@tool(approval=True)
def book_flight(flight_number: str, passenger: str) -> str:
    """Book a seat on a flight."""
    return f"Booked {flight_number} for {passenger}. The booking code is K7Q2M."


@tool(approval=True)
def cancel_booking(booking_code: str) -> str:
    """Cancel a booking."""
    return f"Booking {booking_code} is cancelled."
