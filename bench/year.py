"""Stretch a month of history to a year inside ClickHouse, since folding that many scans takes too long."""

import time

from stocktake.stores.clickhouse.connection import ClickHouse
from stocktake.stores.clickhouse.reads import Inventory

_DAYS, _MONTHS = 30, 12

# Each earlier month repeats the packages' changes under digests of its own. Other kinds are resent daily,
# one in a hundred as a delta, though on a twentieth of the hosts they skip the three weeks before today.
_SHIFTED = """CREATE OR REPLACE TABLE shifted ENGINE = Memory AS
    SELECT * EXCEPT (days) REPLACE (
        collected_at - toIntervalDay(days) AS collected_at,
        received_at - toIntervalDay(days) AS received_at,
        toStartOfMonth(collected_at - toIntervalDay(days)) AS month,
        if(kind = 'package', cityHash64(digest, days), digest) AS digest,
        if(kind != 'package' AND cityHash64(digest, days) %% 100 = 0, 'delta', toString(mode)) AS mode,
        items + if(kind = 'package', digest %% 5, 0) AS items
    ) FROM (
        SELECT *, materialize(digest) AS original,
            arrayJoin(if(kind = 'package', [%(first)s], range(%(first)s, %(next)s))) AS days
        FROM first_records
    ) WHERE days > if(cityHash64(agent_id) %% 20 = 0, 21, 0) SETTINGS prefer_column_name_to_alias = 1"""
_ADD = (
    """INSERT INTO holdings${g} SELECT tenant_id, agent_id, kind, bucket, copy, copied_to, entries, times
    FROM first_holdings JOIN (
        SELECT DISTINCT original, digest AS copy, month AS copied_to FROM shifted
    ) AS copies ON digest = original""",
    "INSERT INTO asset_inventory_records${g} SELECT * EXCEPT (original) FROM shifted",
)
_COPY_FIRST_MONTH = (
    "CREATE TABLE first_records ENGINE = MergeTree ORDER BY () AS SELECT * FROM asset_inventory_records${g}",
    """CREATE TABLE first_holdings ENGINE = MergeTree ORDER BY () AS SELECT * FROM holdings${g} FINAL
    WHERE (digest, month) IN (SELECT digest, min(month) FROM first_records GROUP BY digest)""",
)
_MERGES = "SELECT 1 FROM system.merges WHERE database = currentDatabase()"
_WITHOUT_HOLDINGS = """SELECT count() FROM asset_inventory_records${g}
    WHERE kind != 'process' AND (digest, month) NOT IN (SELECT digest, month FROM holdings${g})"""


def stretch(store: ClickHouse) -> int:
    """Return the number of records, once the server has stopped merging them."""
    inventory = Inventory(store)
    for statement in _COPY_FIRST_MONTH:
        inventory.query(statement, {})
    for first in range(0, _MONTHS * _DAYS, _DAYS):
        for statement in (_SHIFTED, *_ADD):
            inventory.query(statement, {"first": first, "next": first + _DAYS})
    store.query("DROP TABLE shifted")
    if inventory.query(_WITHOUT_HOLDINGS, {}) != [(0,)]:
        raise SystemExit("some of the year's records have no holdings")
    quiet_seconds = 0
    while quiet_seconds < 10:
        time.sleep(1)
        quiet_seconds = 0 if store.query(_MERGES) else quiet_seconds + 1
    return int(inventory.query("SELECT count() FROM asset_inventory_records${g}", {})[0][0])
