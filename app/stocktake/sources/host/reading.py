"""What the readers of one kind have found, and whether it is all there is."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from stocktake.errors import InputError, RefusedError
from stocktake.inventory.compose import tidy_item
from stocktake.inventory.kinds import Item, Kind

_PROGRAM_SECONDS = 120


@dataclass
class Reading:
    kind: Kind
    items: list[Item] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # With any, the items are not a full list.
    left_out: list[str] = field(default_factory=list)

    def add(self, **found: Any) -> None:
        try:
            if item := tidy_item(self.kind, found):
                self.items.append(item)
        except RefusedError as error:
            # No record could ever hold this item, so the rest still make a full list.
            self.left_out.append(f"left out {str(found.get('name'))[:40]!r}: its {error.where} {error.rule}")

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Let one source fail without costing the others."""
        try:
            yield
        except OSError as error:
            place = f" {error.filename}" if error.filename else ""
            self.problems.append(f"cannot read{place}: {error.strerror or error}")
        except InputError as error:
            self.problems.append(str(error))


def damaged_entries(path: str, count: int) -> InputError:
    return InputError(f"{path} is damaged: it has entries that cannot be read ({count:,})")


def run_program(*arguments: str) -> str:
    """Return a program's output, or raise `InputError` if it failed."""
    try:
        done = subprocess.run(
            arguments,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"LC_ALL": "C.UTF-8", "SYSTEMD_COLORS": "0"},
            timeout=_PROGRAM_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{arguments[0]} did not answer in {_PROGRAM_SECONDS} s") from None
    # rpm reports a damaged database this way, and still exits with 0.
    errors = [line for line in done.stderr.splitlines() if done.returncode or line.startswith("error:")]
    if done.returncode or errors:
        raise InputError(f"{arguments[0]} failed: {errors[0] if errors else f'exit code {done.returncode}'}")
    return done.stdout
