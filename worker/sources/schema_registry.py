"""Decodes Avro, Protobuf and JSON keys and values whose schemas are in a Schema Registry.

Confluent's client fetches the schemas. Its deserializers are not used: they accept trailing bytes,
expand an Avro schema again for every record, and need a compiled class for Protobuf.
"""

import functools
import io
import json
import ssl
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit
from uuid import UUID

import fastavro
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError

from warmstart.common.errors import BadEvent, Unavailable, UserError
from warmstart.schemas import limits
from warmstart.worker.sources.documents import Document, parse_json
from warmstart.worker.sources.protobuf import create_protobuf_reader

TIMEOUT_SECONDS = 3.0  # short enough for a worker to stop promptly
MAX_CACHED_SCHEMAS = 1000
_ERROR_CACHE_TTL_SECONDS = 5  # how long a missing or invalid schema is not requested again
_MAX_REFERENCES = 200
_NOT_FOUND_ERROR_CODES = (40401, 40402, 40403)  # subject, version, schema; any other 404 means a wrong URL
_UNKNOWN_SCHEMA_MESSAGE = "is not in the Schema Registry, or refers to one that is not"

PayloadReader = Callable[[bytes], Document]


class SchemaRegistry:
    """A caching Schema Registry client. Not thread-safe. Credentials in the URL are sent as basic auth."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or "@" in parts.path + parts.query + parts.fragment:
            raise UserError(
                "schema_registry is not a URL like https://USER:PASSWORD@HOST:8081. "
                "Percent-encode any / ? # or @ in the password."
            )
        self._url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        credentials = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        config = {"url": self._url, "basic.auth.user.info": credentials, "timeout": TIMEOUT_SECONDS, "max.retries": 0}
        verify_paths = ssl.get_default_verify_paths()  # the system's CA certificates, not the client's bundle
        self._client = SchemaRegistryClient(config | {"ssl.ca.location": verify_paths.cafile or verify_paths.capath})
        # Python 3.13 rejects a CA made by a plain `openssl req -x509`, and the client has no setting for this.
        self._client._rest_client.verify.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._get_reader = functools.lru_cache(MAX_CACHED_SCHEMAS)(self._fetch_reader)
        self._cached_errors: dict[int | UUID, str] = {}
        self._cached_errors_expire_at = 0.0

    def decode(self, data: bytes) -> Document:
        """Decode `data`, which starts with its schema id.

        Raises `BadEvent` if the data is invalid, and `Unavailable` if the registry does not respond.
        """
        if len(data) > limits.MAX_EVENT_BYTES:
            raise BadEvent(f"the value is larger than {limits.MAX_EVENT_BYTES} bytes")
        schema_id: int | UUID = UUID(bytes=data[1:17]) if data[0] else int.from_bytes(data[1:5])
        if schema_id in self._cached_errors and time.monotonic() < self._cached_errors_expire_at:
            raise BadEvent(self._cached_errors[schema_id])
        try:
            read_payload = self._get_reader(schema_id)
        except BadEvent as error:
            if time.monotonic() >= self._cached_errors_expire_at or len(self._cached_errors) >= MAX_CACHED_SCHEMAS:
                self._cached_errors = {}
                self._cached_errors_expire_at = time.monotonic() + _ERROR_CACHE_TTL_SECONDS
            self._cached_errors[schema_id] = f"schema {schema_id} {error}"
            raise BadEvent(self._cached_errors[schema_id]) from None
        return read_payload(data[17 if data[0] else 5 :])

    def _fetch_reader(self, schema_id: int | UUID) -> PayloadReader:
        schema = self._fetch_schema(schema_id)
        if schema.schema_type == "JSON":
            return parse_json
        if schema.schema_type == "PROTOBUF":
            schema = self._fetch_schema(schema_id, "serialized")  # a compiled descriptor instead of .proto text
            return create_protobuf_reader(str(schema.schema_str), self._fetch_references(schema, "serialized"))
        if schema.schema_type not in ("AVRO", None):
            raise BadEvent(f"is {str(schema.schema_type)[:20]}; only Avro, Protobuf and JSON Schema are read")
        return _create_avro_reader([*self._fetch_references(schema).values(), str(schema.schema_str)])

    def _fetch_schema(self, schema_id: int | UUID, schema_format: str | None = None) -> Schema:
        if isinstance(schema_id, UUID):
            return self._send_request(lambda: self._client.get_schema_by_guid(str(schema_id), schema_format))
        if schema_id >= 2**31:  # overflows a Java int, so the registry would respond as it does to a wrong URL
            raise BadEvent(_UNKNOWN_SCHEMA_MESSAGE)
        return self._send_request(lambda: self._client.get_schema(schema_id, fmt=schema_format))

    def _fetch_references(self, schema: Schema, schema_format: str | None = None) -> dict[str, str]:
        """Return the text of every schema that `schema` refers to, transitively, by name in dependency order."""
        schema_texts: dict[str, str] = {}
        visited: set[str] = set()

        def visit_reference(reference: Any) -> None:
            visited.add(reference.name)
            if len(visited) > _MAX_REFERENCES:
                raise BadEvent(f"refers to more than {_MAX_REFERENCES} others")
            referenced_schema = self._send_request(
                lambda: self._client.get_version(reference.subject, reference.version, True, schema_format).schema
            )
            visit_references(referenced_schema)
            schema_texts[reference.name] = str(referenced_schema.schema_str)

        def visit_references(parent: Schema) -> None:
            for reference in parent.references or ():
                if reference.name not in visited:
                    visit_reference(reference)

        visit_references(schema)
        return schema_texts

    def _send_request(self, request: Callable[[], Schema]) -> Schema:
        self._client.clear_caches()  # the caches are unbounded, and ignore the requested schema format
        try:
            if (schema := request()).schema_str is not None:
                return schema
            cause = "the response is not a schema"
        except SchemaRegistryError as error:
            if error.http_status_code == 404 and error.error_code in _NOT_FOUND_ERROR_CODES:
                raise BadEvent(_UNKNOWN_SCHEMA_MESSAGE) from None
            cause = f"the response is HTTP {error.http_status_code}"
        except Exception as error:  # the client propagates any exception from its HTTP library or its parsing
            cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise Unavailable(f"A request to the Schema Registry at {self._url} failed: {cause}.")


def _create_avro_reader(schema_texts: list[str]) -> PayloadReader:
    """Return a reader for the last of `schema_texts`. The earlier ones are the schemas that it refers to."""
    named_schemas: dict[str, Any] = {}
    semantic_types: dict[str, str] = {}

    def visit_node(node: dict[str, Any]) -> dict[str, Any]:
        """Record the Kafka Connect type of `node`, if it is a field, and return it without its default."""
        node.pop("default", None)  # unused with the writer's schema, and registries accept invalid ones
        avro_types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
        for avro_type in avro_types:
            if "name" in node and isinstance(avro_type, dict) and "connect.name" in avro_type:
                semantic_types[node["name"]] = avro_type["connect.name"]
        return node

    try:
        *_, schema = [
            fastavro.parse_schema(json.loads(text, object_hook=visit_node), named_schemas) for text in schema_texts
        ]
    except Exception as error:  # fastavro raises arbitrary exception types for a malformed schema
        raise BadEvent(f"is not valid Avro: {str(error)[:200]}") from None

    def read_payload(payload: bytes) -> Document:
        stream = io.BytesIO(payload)
        try:
            record = fastavro.schemaless_reader(stream, schema)
        except Exception as error:  # likewise for a malformed payload
            raise BadEvent(f"the value does not fit its Avro schema ({type(error).__name__})") from None
        if stream.tell() < len(payload):
            raise BadEvent("the value does not fit its Avro schema (bytes are left over)")
        return Document(record, semantic_types)

    return read_payload
