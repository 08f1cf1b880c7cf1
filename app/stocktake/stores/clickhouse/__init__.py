"""The inventory tables in ClickHouse."""
