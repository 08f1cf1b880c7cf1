"""Real Kafka, ClickHouse and Postgres on loopback, with the workers, under one directory."""

from stocktake.local.stack import ProcessStatus, describe

__all__ = ["ProcessStatus", "describe"]
