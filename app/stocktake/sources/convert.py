"""Turn files that other tools wrote into records, recognising each by its content.

A format is a module with a function that takes the text, the `Options` and the `Report`, and yields
records. It counts what it converted and skipped in the report, calls `report.drop` for a part that it
loses, and raises `InputError` if the whole file is of no use. To plug one in, add a test of the file's
head to `_convert_file` or, for a JSON document, the key that marks it to `_Marks`.
"""

import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO

import msgspec
from msgspec import Raw, Struct

from stocktake.errors import InputError
from stocktake.inventory.record import Record
from stocktake.sources import bundles, osquery, sbom
from stocktake.sources.conversion import Options, Report
from stocktake.sources.files import STANDARD_INPUT, display_name, open_text
from stocktake.sources.sbom import cyclonedx, cyclonedx_xml, spdx, spdx_tags

MAX_DOCUMENT_CHARACTERS = 256 << 20
_HEAD_CHARACTERS = 64 << 10
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_UNKNOWN = "is not CycloneDX (JSON, XML), SPDX 2 (JSON, tag-value), an osquery result log or a sync bundle"


class _Marks(Struct):
    """The top-level keys that tell JSON documents apart. They may come anywhere in the file."""

    bom_format: Raw = msgspec.field(default=Raw(), name="bomFormat")
    spdx_version: Raw = msgspec.field(default=Raw(), name="spdxVersion")
    bundle_hash: Raw = Raw()
    predicate: Raw = Raw()  # An in-toto statement around an SBOM.
    sbom: Raw = Raw()  # GitHub's API around an SPDX document.


def convert(paths: Iterable[str], options: Options, report: Report) -> Iterator[Record]:
    """Yield the records of every file. One that fails is reported, and costs the others nothing."""
    for path in _files(paths, report):
        name = display_name(path)
        try:
            # A stray byte refuses a document, but must not cost a log its other lines.
            with open_text(path, errors="surrogateescape") as stream:
                yield from _convert_file(stream, path, options, report)
        except InputError as error:
            report.drop(name, str(error).removeprefix(f"{name}: "))
        except OSError as error:
            report.drop(name, error.strerror or error)


def follow(paths: Sequence[str], options: Options, report: Report) -> Iterator[Record]:
    """Yield the records of live osquery logs for ever."""
    for path in paths:
        with open_text(path, errors="replace") as stream:
            head = stream.read(_HEAD_CHARACTERS)
        with Path(path).open("rb") as file:
            is_plain = file.read(1) not in (b"\x1f", b"\xfe", b"\xff")  # Neither gzip nor UTF-16.
        if not is_plain or (head.strip() and not osquery.recognises(head)):
            raise InputError(f"{path}: --follow reads only result logs as osquery writes them")
    return osquery.convert(osquery.follow(*paths), ", ".join(paths), options, report)


def _files(paths: Iterable[str], report: Report) -> Iterator[str]:
    for path in paths:
        if path == STANDARD_INPUT or not Path(path).is_dir():
            yield path
        elif found := sorted(_files_under(path, report), key=osquery.oldest_first):
            yield from found
        else:
            report.drop(path, "holds no files")


def _files_under(top: str, report: Report) -> Iterator[str]:
    def unreadable(error: OSError) -> None:
        report.drop(error.filename, error.strerror)

    for folder, folders, names in os.walk(top, onerror=unreadable):
        entries = [Path(folder, name) for name in (*folders, *names)]
        folders.clear()
        for entry in entries:
            if entry.name.startswith("."):
                report.skipped["hidden files and folders"] += 1
            elif entry.is_file():
                yield str(entry)
            elif entry.is_dir() and not entry.is_symlink():
                folders.append(entry.name)
            else:
                report.drop(str(entry), "is neither a file nor a plain folder; name it to read it")


def _convert_file(stream: TextIO, path: str, options: Options, report: Report) -> Iterable[Record]:
    name = display_name(path)
    head = stream.read(_HEAD_CHARACTERS)
    start = head.lstrip()
    if not start:
        raise InputError("is empty")
    if osquery.recognises(head):
        earlier = osquery.starts_of_lists(path)
        return osquery.convert(_lines(head, stream, name, report), name, options, report, earlier=earlier)
    if start.startswith("{"):
        return _convert_json(_whole(head, stream).encode(), name, options, report)
    if start.startswith("<") and cyclonedx_xml.recognises(_STRAY_BYTE.sub("?", start)):
        return sbom.convert(cyclonedx_xml.read(_whole(start, stream)), name, options, report)
    if spdx_tags.recognises(start):
        return sbom.convert(spdx_tags.read(_whole(start, stream)), name, options, report)
    raise InputError("holds NUL characters; if it is text, save it as UTF-8" if "\0" in head else _UNKNOWN)


def _whole(head: str, stream: TextIO) -> str:
    text = head + stream.read(MAX_DOCUMENT_CHARACTERS + 1 - len(head))
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise InputError(f"is over the limit of {MAX_DOCUMENT_CHARACTERS >> 20} MiB for one document")
    if not text.isascii() and (stray := _STRAY_BYTE.search(text)):
        line = text.count("\n", 0, stray.start()) + 1
        raise InputError(f"line {line} is not UTF-8 text; save it as UTF-8")
    return text


def _lines(head: str, stream: TextIO, name: str, report: Report) -> Iterator[str]:
    read_line = partial(stream.readline, MAX_DOCUMENT_CHARACTERS)
    is_told = False
    for number, line in enumerate(chain(io.StringIO(head + read_line()), iter(read_line, "")), 1):
        if not line.isascii() and _STRAY_BYTE.search(line):
            line = line.encode(errors="surrogateescape").decode(errors="replace")
            if not is_told:
                report.warn(
                    f"{name}: line {number} is the first with bytes that are not UTF-8; each is U+FFFD"
                )
                is_told = True
        yield line


def _convert_json(text: bytes, name: str, options: Options, report: Report) -> Iterable[Record]:
    try:
        marks = msgspec.json.decode(text, type=_Marks)
        if (inner := marks.predicate or marks.sbom) and not (marks.bom_format or marks.spdx_version):
            text = bytes(inner)
            marks = msgspec.json.decode(text, type=_Marks)
        if marks.bom_format:
            return sbom.convert(cyclonedx.read(text), name, options, report)
        if marks.spdx_version:
            return sbom.convert(spdx.read(text), name, options, report)
        if marks.bundle_hash:
            return bundles.convert(text, name, options, report)
    except msgspec.DecodeError as error:
        raise InputError(_explain(error, text)) from None
    except RecursionError:
        raise InputError("is nested too deeply") from None
    raise InputError(_UNKNOWN)


def _explain(error: msgspec.DecodeError, text: bytes) -> str:
    if isinstance(error, msgspec.ValidationError):
        return f"breaks its format: {error}"
    cause, found, offset = str(error).rpartition(" (byte ")
    if not found:
        return f"is not complete JSON: {error}"
    line = text.count(b"\n", 0, int(offset.rstrip(")"))) + 1
    return f"line {line}: {cause}"
