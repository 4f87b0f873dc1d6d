"""The journal on PostgreSQL."""

from retinue.errors import needs

with needs("postgres"):
    from retinue.journal.postgres.journal import PostgresJournal as PostgresJournal
