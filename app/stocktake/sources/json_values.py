"""Cut a stream into its JSON objects: one a line, indented, or in an array. A bad one costs only itself."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

import msgspec

MAX_VALUE_CHARACTERS = 32 << 20  # Room for the largest record, however it is indented.

_READ_CHARACTERS = 1 << 20
# What stands between objects. Files joined with `cat` have byte-order marks in the middle.
_SEPARATORS = re.compile(r"[\s,\[\]\ufeff]*")
_ONE_VALUE = msgspec.json.Decoder(msgspec.Raw)
_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str)


class Value(NamedTuple):
    line: int
    text: str
    problem: str | None = None


class _Reader:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._buffer = ""
        self._at = 0
        self._line = 1
        self._indent = 0
        self._open_arrays = 0

    def values(self) -> Iterator[Value]:
        while self._skip_separators():
            line = self._line
            text, problem = self._whole_line() or self._scan()
            yield Value(line, text, problem)
        if self._open_arrays > 0:
            yield Value(self._line, "", "the array is never closed, so the file may be cut short")

    def _skip_separators(self) -> bool:
        while True:
            found = _SEPARATORS.match(self._buffer, self._at)
            skipped = self._take(found.end() if found else self._at)
            self._open_arrays += skipped.count("[") - skipped.count("]")
            if "\n" in skipped:
                self._indent = len(skipped) - skipped.rindex("\n") - 1
            if self._at < len(self._buffer):
                return True
            if not self._read_more(1):
                return False

    def _whole_line(self) -> tuple[str, None] | None:
        """The usual case, and several times faster than scanning."""
        if self._open_arrays or self._buffer[self._at] != "{":
            return None
        if (end := self._buffer.find("\n", self._at)) < 0:
            return None
        try:
            _ONE_VALUE.decode(self._buffer[self._at : end])
        except (msgspec.DecodeError, UnicodeEncodeError, RecursionError):
            return None
        return self._take(end), None

    def _scan(self) -> tuple[str, str | None]:
        if self._buffer[self._at] != "{":
            return self._skip_value(), "expected a record, which starts with {"
        while True:
            try:
                return self._take(_SCANNER.raw_decode(self._buffer, self._at)[1]), None
            except RecursionError:
                return self._skip_value(), "is nested too deeply"
            except json.JSONDecodeError as error:
                pending = len(self._buffer) - self._at
                # No token spans lines, so an error before the last line is not for want of more text.
                is_final = self._buffer.find("\n", error.pos, len(self._buffer) - 1) >= 0
                if pending > MAX_VALUE_CHARACTERS and not is_final:
                    return self._skip_value(), f"is longer than {MAX_VALUE_CHARACTERS >> 20} MiB"
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                if is_final or not self._read_more(pending):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    place = (
                        f"line {line}, column {error.colno}" if line > self._line else f"column {error.colno}"
                    )
                    return self._skip_value(), f"is not valid JSON: {cause[0].lower()}{cause[1:]} at {place}"

    def _skip_value(self) -> str:
        """Skip to the next line that opens an object no deeper than this one. Return how it began."""
        opening = re.compile(rf"\n[ \t]{{0,{self._indent}}}(?=\{{)")
        passed = ""
        while not (found := opening.search(self._buffer, self._at)):
            last_line = self._buffer.rfind("\n", self._at)
            text = self._take(
                last_line if len(self._buffer) - last_line < 1024 and last_line >= 0 else len(self._buffer)
            )
            passed = passed or text
            if not self._read_more(1):
                self._open_arrays = 0
                return passed + self._take(len(self._buffer))
        return passed + self._take(found.start())

    def _take(self, end: int) -> str:
        text = self._buffer[self._at : end]
        self._line += text.count("\n")
        self._at = end
        return text

    def _read_more(self, at_least: int) -> bool:
        """Read whole lines where they are short, so that a live pipe is not kept waiting."""
        pieces, size = [], 0
        while size < at_least and (piece := self._stream.readline(_READ_CHARACTERS)):
            pieces.append(piece)
            size += len(piece)
        if pieces:
            self._buffer, self._at = "".join([self._buffer[self._at :], *pieces]), 0
        return bool(pieces)


def json_values(stream: TextIO) -> Iterator[Value]:
    return _Reader(stream).values()
