"""osquery's result logs, in snapshot, batch and event form."""

from pathlib import Path

from stocktake.sources.osquery.converter import convert
from stocktake.sources.osquery.live import follow
from stocktake.sources.osquery.rotation import oldest_first, starts_of_lists
from stocktake.sources.osquery.runs import recognises

PACK = Path(__file__).with_name("pack.json")

__all__ = ["PACK", "convert", "follow", "oldest_first", "recognises", "starts_of_lists"]
