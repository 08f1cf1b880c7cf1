"""A RecordBatch in either encoding, with its records left as bytes."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from msgspec import Raw, Struct

from stocktake.gateway.protocol import BATCH, MAX_BATCH_RECORDS, PROTOCOL_VERSION, Refusal, RejectedError
from stocktake.inventory import json_form
from stocktake.inventory.protos import message_class
from stocktake.inventory.record import Encoding


class Batch(NamedTuple):
    batch_id: str
    protocol_version: int
    records: list[bytes]  # At most one more than a batch may hold.


class _JsonBatch(Struct, forbid_unknown_fields=True):
    batch_id: str = ""
    protocol_version: int = 0
    records: list[Raw] = []


def encode_batch(batch_id: str, records: Sequence[bytes], encoding: Encoding) -> bytes:
    if encoding is Encoding.JSON:
        return msgspec.json.encode(_JsonBatch(batch_id, PROTOCOL_VERSION, list(map(Raw, records))))
    batch = _protobuf_batch()(batch_id=batch_id, protocol_version=PROTOCOL_VERSION, records=records)
    return bytes(batch.SerializeToString())


def decode_batch(body: bytes, encoding: Encoding) -> Batch:
    try:
        if encoding is Encoding.JSON:
            batch = msgspec.json.decode(body, type=_JsonBatch)
        else:
            batch = _protobuf_batch().FromString(body)
    except DecodeError:
        raise RejectedError(Refusal.MALFORMED, "the body is not a protobuf RecordBatch") from None
    except json_form.DECODE_ERRORS as error:
        detail = f"the body is not a JSON batch: {json_form.refusal(error)}"
        raise RejectedError(Refusal.MALFORMED, detail) from None
    records = list(map(bytes, batch.records[: MAX_BATCH_RECORDS + 1]))
    return Batch(batch.batch_id, batch.protocol_version, records)


@cache
def _protobuf_batch() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="batch.proto", syntax="proto3")
    message_class(BATCH).DESCRIPTOR.CopyToProto(message := file.message_type.add())
    records = next(field for field in message.field if field.name == "records")
    records.type = records.TYPE_BYTES
    records.ClearField("type_name")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(message.name))
