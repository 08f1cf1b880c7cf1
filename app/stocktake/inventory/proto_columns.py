"""Protobuf into Arrow, by ptars.

ptars trusts its input, and a malformed message can crash the process. So it takes only `WellFormed` bytes,
which protobuf itself has read and written again.
"""

from functools import cache
from typing import Any, NewType

import pyarrow as pa
from ptars import HandlerPool

WellFormed = NewType("WellFormed", bytes)


def well_formed(view: Any, body: bytes) -> WellFormed:
    """Raises protobuf's `DecodeError`."""
    message = view.FromString(body)
    message.DiscardUnknownFields()
    return WellFormed(message.SerializeToString())


def items_of(view: Any, bodies: list[WellFormed]) -> pa.Array:
    """The items of all the bodies, which are messages of one of the views of Record."""
    return _handler(view).list_to_record_batch(bodies).column("items").flatten()


@cache
def _handler(view: Any) -> Any:
    return HandlerPool([view.DESCRIPTOR.file]).get_for_message(view.DESCRIPTOR)
