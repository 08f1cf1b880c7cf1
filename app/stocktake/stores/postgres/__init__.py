"""The asset registry in Postgres."""

from stocktake.stores.postgres.schema import migrate

__all__ = ["migrate"]
