"""Where topics/, schemas/ and sql/ are: inside the wheel, or at the top of a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_CHECKOUT = _PACKAGE.parents[1]
_ROOT = _CHECKOUT if _PACKAGE.parent.name == "app" else _PACKAGE / "data"

SCHEMAS = _ROOT / "schemas"
SQL = _ROOT / "sql"
TOPICS = _ROOT / "topics"
