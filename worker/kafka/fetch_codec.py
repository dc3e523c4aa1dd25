"""A faster codec for the per-partition fields of fetch requests and responses.

aiokafka makes three calls per integer. This codec makes one `struct` call per partition.
"""

import struct
from collections.abc import Sequence
from io import BytesIO
from itertools import takewhile
from typing import Any

from aiokafka.protocol.fetch import FetchRequest_v11, FetchResponse_v11
from aiokafka.protocol.types import Int16, Int32, Int64, Schema

_STRUCT_CODES: dict[object, str] = {Int16: "h", Int32: "i", Int64: "q"}


class PackedSchema(Schema):
    """Has the same wire format as `schema`, but packs its leading integers with a single `struct`."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(*zip(schema.names, schema.fields, strict=True))
        codes = [_STRUCT_CODES[field] for field in takewhile(_STRUCT_CODES.__contains__, self.fields)]
        self._leading_struct = struct.Struct(">" + "".join(codes))
        self._trailing_fields: Sequence[Any] = self.fields[len(codes) :]

    def encode(self, item: Sequence[Any]) -> bytes:
        return super().encode(item) if self._trailing_fields else self._leading_struct.pack(*item)

    def decode(self, data: BytesIO) -> tuple[Any, ...]:
        return *self._leading_struct.unpack(data.read(self._leading_struct.size)), *[
            field.decode(data) for field in self._trailing_fields
        ]


def install_codec() -> None:
    """Patch fetch protocol version 11, which aiokafka uses with every broker since Kafka 2.3."""
    for message in (FetchRequest_v11, FetchResponse_v11):
        topics: Any = message.SCHEMA.fields[message.SCHEMA.names.index("topics")]
        partitions = topics.array_of.fields[1]
        partitions.array_of = PackedSchema(partitions.array_of)
