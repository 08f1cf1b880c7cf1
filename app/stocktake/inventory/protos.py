"""The messages of schemas/, and cut-down views of Record that decode faster than the whole."""

from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto

from stocktake.inventory.kinds import Kind
from stocktake.resources import SCHEMAS

RECORD = "seagull.inventory.v1.Record"

_Messages = dict[str, DescriptorProto]


@cache
def message_class(full_name: str) -> Any:
    return message_factory.GetMessageClass(_whole_pool().FindMessageTypeByName(full_name))


@cache
def envelope_class() -> Any:
    """A Record whose items are left as bytes."""

    def cut(messages: _Messages) -> None:
        items = next(field for field in messages["Record"].field if field.name == "items")
        _retype(items, FieldDescriptorProto.TYPE_BYTES)

    return _view(cut)


@cache
def items_class(kind: Kind) -> Any:
    """A Record with nothing but items of one kind, and with enums and times as plain numbers.

    Arrow builds no columns for the other kinds, and a time out of range is seen instead of clamped.
    """

    def cut(messages: _Messages) -> None:
        _keep_only(messages["Record"], "items")
        _keep_only(messages["Item"], kind.name)
        instant = messages["Record"].nested_type.add(name="Instant")
        instant.field.extend(messages["Timestamp"].field)
        for field in messages[messages["Item"].field[0].type_name.rpartition(".")[2]].field:
            if field.type == FieldDescriptorProto.TYPE_ENUM:
                _retype(field, FieldDescriptorProto.TYPE_INT32)
            elif field.name == kind.time_field:
                field.type_name = f".{RECORD}.Instant"

    return _view(cut)


@cache
def _whole_pool() -> descriptor_pool.DescriptorPool:
    return _pool(lambda messages: None)


def _view(cut: Callable[[_Messages], None]) -> Any:
    return message_factory.GetMessageClass(_pool(cut).FindMessageTypeByName(RECORD))


def _pool(cut: Callable[[_Messages], None]) -> descriptor_pool.DescriptorPool:
    files = descriptor_pb2.FileDescriptorSet.FromString((SCHEMAS / "descriptors.binpb").read_bytes()).file
    cut({message.name: message for file in files for message in file.message_type})
    pool = descriptor_pool.DescriptorPool()
    for file in files:
        pool.Add(file)
    return pool


def _keep_only(message: DescriptorProto, name: str) -> None:
    for field in [field for field in message.field if field.name != name]:
        message.field.remove(field)


def _retype(field: FieldDescriptorProto, plain: "FieldDescriptorProto.Type.ValueType") -> None:
    field.type = plain
    field.ClearField("type_name")
