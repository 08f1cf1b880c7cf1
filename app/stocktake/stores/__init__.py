"""ClickHouse and Postgres: the only code that knows SQL or a driver's errors."""
