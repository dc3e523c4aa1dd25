"""Decoding of Avro, Protobuf and JSON values against a mock Schema Registry."""

import io
import socket
import subprocess
import sys
import uuid

import fastavro
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory, text_format, timestamp_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from tests.support.mock_registry import MockRegistry
from warmstart.common.errors import BadEvent, Unavailable, UserError
from warmstart.worker.sources import schema_registry
from warmstart.worker.sources.schema_registry import SchemaRegistry

VIEW_SCHEMA = {"type": "record", "name": "View", "fields": [{"name": "user", "type": "string"}]}
AVRO_PAYLOAD = b"\x06ana"  # Avro's zigzag encoding of the length 3 is 6


@pytest.fixture
def server():
    with MockRegistry() as server:
        yield server


def test_avro_and_json_are_decoded_and_each_schema_is_fetched_once(server):
    avro_prefix = server.register_schema("a", VIEW_SCHEMA)
    json_prefix = server.register_schema("j", {"type": "object"}, schemaType="JSON")
    registry = SchemaRegistry(server.url + "/")
    for _ in range(3):
        assert (
            registry.decode(avro_prefix + AVRO_PAYLOAD).value
            == registry.decode(json_prefix + b'{"user": "ana"}').value
            == {"user": "ana"}
        )
    assert server.requests == ["/schemas/ids/1", "/schemas/ids/2"]


def test_schema_references_are_resolved(server):
    server.register_schema("shop/view", VIEW_SCHEMA)
    visit_schema = {"type": "record", "name": "Visit", "fields": [{"name": "first", "type": "View"}]}
    schema_prefix = server.register_schema(
        "visit", visit_schema, references=[{"name": "View", "subject": "shop/view", "version": 1}]
    )
    assert SchemaRegistry(server.url).decode(schema_prefix + AVRO_PAYLOAD).value == {"first": {"user": "ana"}}


@pytest.mark.parametrize("default", [None, 0, []])
def test_invalid_avro_default_is_ignored(server, default):
    schema = VIEW_SCHEMA | {"fields": [{"name": "user", "type": "string", "default": default}]}
    value = server.register_schema("a", schema) + AVRO_PAYLOAD
    assert SchemaRegistry(server.url).decode(value).value == {"user": "ana"}


def test_schema_cache_is_bounded(server, monkeypatch):
    monkeypatch.setattr(schema_registry, "MAX_CACHED_SCHEMAS", 2)
    registry = SchemaRegistry(server.url)
    schema_prefixes = [server.register_schema("a", VIEW_SCHEMA) for _ in range(3)]
    for schema_prefix in (*schema_prefixes, schema_prefixes[2], schema_prefixes[0]):
        registry.decode(schema_prefix + AVRO_PAYLOAD)
    assert [path[-1] for path in server.requests] == ["1", "2", "3", "1"]


def test_undecodable_value_raises_bad_event(server):
    recursive_schema = {"type": "record", "name": "Link", "fields": [{"name": "next", "type": ["null", "Link"]}]}
    fastavro.schemaless_writer(huge_length := io.BytesIO(), "long", 10**12)
    registry = SchemaRegistry(server.url)
    view_prefix = server.register_schema("a", VIEW_SCHEMA)
    for value, reason in (
        (view_prefix + AVRO_PAYLOAD[:-1], "does not fit"),
        (view_prefix + AVRO_PAYLOAD + b"x", "left over"),
        (view_prefix + b"\x00" * (1 << 20), "larger than"),
        (server.register_schema("b", recursive_schema) + b"\x02" * 500_000 + b"\x00", "does not fit"),
        (
            server.register_schema("c", {"type": "array", "items": "null"}) + huge_length.getvalue() + b"\x00",
            "does not fit",
        ),
        (server.register_schema("d", "{}", schemaType="JSON") + b"[" * 500 + b"]" * 500, "nested more than"),
        (server.register_schema("e", "AAAA", schemaType="PROTOBUF") + b"\x00", "not a Protobuf descriptor"),
        (server.register_schema("p", "message M {}", schemaType="PROTOBUF") + b"\x00", "format=serialized.*25.2"),
        (server.register_schema("x", "<a/>", schemaType="XML") + b"\x00", "only Avro, Protobuf and JSON Schema"),
        (b"\0\x80\0\0\0" + AVRO_PAYLOAD, "schema 2147483648 is not in the Schema Registry"),
        (b"\1" + uuid.UUID(int=99).bytes + AVRO_PAYLOAD, "0063 is not in the Schema Registry"),
        (server.register_schema("f", {"type": "nonsense"}) + b"\x00", "not valid Avro"),
    ):
        with pytest.raises(BadEvent, match=reason):
            registry.decode(value)


def test_unknown_schema_raises_bad_event_and_error_is_cached(server):
    registry = SchemaRegistry(server.url)
    for _ in range(3):
        with pytest.raises(BadEvent, match="schema 9 is not in the Schema Registry"):
            registry.decode(b"\0\0\0\0\x09" + AVRO_PAYLOAD)
    assert len(server.requests) == 1


@pytest.mark.parametrize("status", [200, 401, 403, 404, 429, 500, 503])
def test_invalid_http_response_raises_unavailable(server, status):
    registry = SchemaRegistry(server.url)
    value = server.register_schema("a", VIEW_SCHEMA) + AVRO_PAYLOAD
    server.status = status
    with pytest.raises(Unavailable, match=server.address):
        registry.decode(value)
    server.status = None
    assert registry.decode(value).value == {"user": "ana"}


@pytest.mark.parametrize("is_listening", [False, True])
def test_connection_failure_or_timeout_raises_unavailable(monkeypatch, is_listening):
    monkeypatch.setattr(schema_registry, "TIMEOUT_SECONDS", 0.05)
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        with pytest.raises(Unavailable):
            SchemaRegistry(f"http://127.0.0.1:{server_socket.getsockname()[1]}").decode(b"\0\0\0\0\x01")


def test_password_is_sent_and_omitted_from_errors():
    with MockRegistry("key:s3/cret") as server:
        value = server.register_schema("a", VIEW_SCHEMA) + AVRO_PAYLOAD
        assert SchemaRegistry(f"http://key:s3%2Fcret@{server.address}").decode(value).value == {"user": "ana"}
        with pytest.raises(Unavailable, match="HTTP 401") as auth_error:
            SchemaRegistry(f"http://key:wrongcret@{server.address}").decode(value)
        for url in (f"http://key:s3/cret@{server.address}", f"http://key:3/cret@{server.address}", "key:cret@host"):
            with pytest.raises(UserError) as url_error:
                SchemaRegistry(url)
            assert "cret" not in f"{auth_error.value}{url_error.value}"


def test_registry_client_is_imported_lazily():
    program = "import sys, warmstart.worker.kafka.topics; sys.exit('confluent_kafka.schema_registry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


PEOPLE_PROTO = """name: "people.proto" syntax: "proto3"
message_type { name: "Actor" field { name: "id" number: 1 type: TYPE_INT64 } }"""
CLICKS_PROTO = """name: "clicks.proto" syntax: "proto3" dependency: ["people.proto", "google/protobuf/timestamp.proto"]
enum_type { name: "Kind" value { name: "VIEW" number: 0 } value { name: "BUY" number: 1 } }
message_type { name: "Other" }
message_type { name: "Shop" nested_type { name: "Click"
  field { name: "actor" number: 1 type: TYPE_MESSAGE type_name: ".Actor" }
  field { name: "kind" number: 2 type: TYPE_ENUM type_name: ".Kind" }
  field { name: "at" number: 3 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
  field { name: "tags" number: 4 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "friend" number: 5 type: TYPE_MESSAGE type_name: ".Actor" } } }"""


def test_protobuf_from_confluent_serializer_is_decoded(server):
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for text in (PEOPLE_PROTO, CLICKS_PROTO):
        pool.Add(text_format.Parse(text, FileDescriptorProto()))
    click_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("Shop.Click"))
    config = {"subject.name.strategy.type": "TOPIC"}
    serialize = ProtobufSerializer(click_class, SchemaRegistryClient({"url": server.url}), config)
    message = click_class(actor={"id": 42}, at={"seconds": 86400}, tags=["a"])
    value = serialize(message, SerializationContext("clicks", MessageField.VALUE))
    registry = SchemaRegistry(server.url)
    expected = {"actor": {"id": 42}, "kind": "VIEW", "at": "1970-01-02T00:00:00Z", "tags": ["a"], "friend": None}
    assert registry.decode(value).value == expected
    for corrupt_value in (value[:-1], value[:5], value[:5] + b"\x02\x12"):
        with pytest.raises(BadEvent, match="does not fit its Protobuf schema"):
            registry.decode(corrupt_value)
