"""The journal on PostgreSQL."""

from retinue.extras import needs

with needs("postgres"):
    from retinue.journal.postgres.journal import PostgresJournal as PostgresJournal
