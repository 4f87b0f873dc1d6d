"""Many machines: workers advance the sessions of a PostgreSQL store, as Temporal schedules them."""
