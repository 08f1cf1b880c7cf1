"""The inventory tables in ClickHouse."""

import os

# Or the driver would tabulate 400 years of dates as it loads, which takes longer than most commands do.
os.environ.setdefault("CLICKHOUSE_DRIVER_LASY_DATE_LUT", "1")
