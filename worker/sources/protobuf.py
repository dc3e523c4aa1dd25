"""Decodes Protobuf messages into built-in Python types, using descriptors from a Schema Registry."""

import base64
import io
from collections.abc import Callable
from typing import Any

import confluent_kafka.schema_registry.protobuf  # noqa: F401  (loads the .proto files built into a registry)
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import SerializationError
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError, Message

from warmstart.common.errors import BadEvent
from warmstart.worker.sources.documents import Document

_DUMMY_SCHEMA_ID = bytes(5)  # SchemaId parses the message indexes only after a schema id


def create_protobuf_reader(schema: str, imports: dict[str, str]) -> Callable[[bytes], Document]:
    """Return a function that decodes payloads of `schema`.

    `schema` and the values of `imports` are file descriptors in Base64. `imports` is in dependency order.
    """
    if ";" in schema or "{" in schema:
        raise BadEvent(
            "came as .proto text, so the registry does not support format=serialized; Redpanda needs version 25.2"
        )
    pool = descriptor_pool.DescriptorPool()
    added_files = set()

    def add_file(name: str, serialized: bytes) -> None:
        file = FileDescriptorProto.FromString(serialized)
        file.name = name
        for dependency in file.dependency:
            if dependency not in added_files:
                add_file(dependency, descriptor_pool.Default().FindFileByName(dependency).serialized_pb)
        if name not in added_files:
            pool.Add(file)
            added_files.add(name)

    try:
        for name, text in (imports | {"the record's own": schema}).items():
            add_file(name, base64.b64decode(text, validate=True))
        file = pool.FindFileByName(name)
    except (ValueError, KeyError, TypeError, DecodeError) as error:
        raise BadEvent(f"is not a Protobuf descriptor: {str(error)[:200]}") from None
    declared_types = FileDescriptorProto.FromString(file.serialized_pb).message_type
    top_level_types = [file.message_types_by_name[declared_type.name] for declared_type in declared_types]

    def read_message(payload: bytes) -> Document:
        schema_id = SchemaId("PROTOBUF")
        try:
            body = schema_id.from_bytes(io.BytesIO(_DUMMY_SCHEMA_ID + payload)).read()
            candidate_types = top_level_types
            for index in schema_id.message_indexes or ():
                message_type = candidate_types[index]
                candidate_types = message_type.nested_types
            return Document(_message_to_builtins(message_factory.GetMessageClass(message_type).FromString(body)))
        except (
            DecodeError,
            SerializationError,
            json_format.Error,
            EOFError,
            IndexError,
            TypeError,
            ValueError,
        ) as error:
            raise BadEvent(f"the value does not fit its Protobuf schema ({type(error).__name__})") from None

    return read_message


def _message_to_builtins(message: Message) -> Any:
    """Convert `message` to a dict with an entry for every field, as in Avro.

    An unset field is None, or its default value if the field does not track presence.

    `MessageToDict` is used only for well-known types. For other messages it would change the events: it
    omits unset optional fields (a null rating is a view, but a missing one is a dead letter), turns 64-bit
    integers into strings, and encodes bytes in Base64 (an id of bytes is read as hexadecimal).
    """
    if message.DESCRIPTOR.full_name.startswith("google.protobuf."):  # well-known types, such as Timestamp and Struct
        return json_format.MessageToDict(message)
    record: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            value_field = field.message_type.fields_by_name["value"]
            record[field.name] = {
                str(name): _field_to_builtins(value_field, element) for name, element in value.items()
            }
        elif field.is_repeated:
            record[field.name] = [_field_to_builtins(field, element) for element in value]
        else:
            record[field.name] = (
                None if field.has_presence and not message.HasField(field.name) else _field_to_builtins(field, value)
            )
    return record


def _field_to_builtins(field: Any, value: Any) -> Any:
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return _message_to_builtins(value) if field.message_type else value
