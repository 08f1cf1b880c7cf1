"""Open a user's file as text."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from stocktake.errors import InputError

STANDARD_INPUT = "-"
_GZIP_MARK = b"\x1f\x8b"


def display_name(path: str | Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextmanager
def open_text(path: str | Path, *, errors: str = "strict") -> Iterator[TextIO]:
    """Read a file or `-`, gzipped or not: UTF-8, or UTF-16 with the mark that PowerShell writes."""
    with ExitStack() as stack:
        source = sys.stdin.fileno() if path == STANDARD_INPUT else path
        binary = io.BufferedReader(stack.enter_context(io.FileIO(source, closefd=source is path)), 1 << 16)
        try:
            unzipped = gzip.GzipFile(fileobj=binary) if binary.peek(2).startswith(_GZIP_MARK) else binary
            is_utf16 = unzipped.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(unzipped, "utf-16" if is_utf16 else "utf-8-sig", errors)
            text._CHUNK_SIZE = 1 << 18  # type: ignore[attr-defined]  # A record is one long line.
            yield text
        except UnicodeDecodeError as error:
            cause = f"is not {error.encoding.upper()} text ({error.reason}); save it as UTF-8"
            raise InputError(f"{display_name(path)}: {cause}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{display_name(path)}: is a damaged gzip file ({error})") from None
