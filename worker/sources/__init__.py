"""Translation of records from configured source topics (JSON, Avro, Protobuf, Debezium) into events."""
