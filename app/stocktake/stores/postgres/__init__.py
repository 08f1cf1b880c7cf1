"""The asset registry in Postgres."""

from stocktake.stores.postgres.schema import check_schema, migrate

__all__ = ["check_schema", "migrate"]
