"""Logs of the long-running commands: one JSON object a line, on standard error."""

import json
import logging

from stocktake.times import format_time

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_QUIET_SECONDS = 10


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(int(record.created * 1000) * 10**6),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _NoFloods(logging.Filter):
    """Libraries log each turn of a retry loop, thousands a second. Let one through now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name.startswith("stocktake") or record.exc_info:
            return True
        line = record.pathname, record.lineno
        if 0 <= record.created - self._last.get(line, 0) < _QUIET_SECONDS:
            return False
        self._last[line] = record.created
        return True


def start_logging() -> None:
    """Log our own notices, and only the warnings of libraries. `extra=` becomes fields."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    handler.addFilter(lambda record: "in the clear" not in str(record.msg))  # aiokafka, on each connection.
    handler.addFilter(_NoFloods())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("stocktake").setLevel(logging.INFO)
    for name in ("aiokafka", "clickhouse_driver"):
        logging.getLogger(name).setLevel(logging.ERROR)
