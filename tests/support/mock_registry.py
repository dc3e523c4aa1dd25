"""A mock Schema Registry on loopback, with the endpoints that Confluent's serializers and the worker use."""

import base64
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockRegistry:
    """Set `status` to answer every request with that HTTP status. `requests` records the requested paths."""

    def __init__(self, credentials=None):
        self.schemas = []
        self.subjects = {}
        self.requests = []
        self.status = None
        self._authorization = credentials and f"Basic {base64.b64encode(credentials.encode()).decode()}"
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, response = registry._handle_request(
                    urlsplit(self.path).path, self.headers["Authorization"], body
                )
                if response.get("schemaType") == "PROTOBUF" and not body and "format=serialized" not in self.path:
                    response = response | {"schema": 'syntax = "proto3";'}  # a real registry returns text by default
                self.send_response(status)
                self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
                self.end_headers()
                self.wfile.write(json.dumps(response).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def register_schema(self, subject, schema, **extra_fields):
        """Register `schema` under `subject`, and return the five-byte wire-format header of its values."""
        self.schemas.append({"schema": schema if isinstance(schema, str) else json.dumps(schema)} | extra_fields)
        self.subjects.setdefault(subject, []).append(len(self.schemas))
        return b"\0" + len(self.schemas).to_bytes(4)

    def _handle_request(self, path, authorization, body):
        self.requests.append(path)
        if self.status or authorization != self._authorization:
            return self.status or 401, {"error_code": self.status or 401, "message": "refused"}
        match = re.fullmatch(r"/schemas/(?:ids/(\d+)|guids/(.+))", path)
        if match and (schema_id := int(match[1] or uuid.UUID(match[2]))) < 2**31:
            if 0 < schema_id <= len(self.schemas):
                return 200, self.schemas[schema_id - 1]
            return 404, {"error_code": 40403, "message": "Schema not found"}
        if match := re.fullmatch(r"/subjects/([^/]+)(?:/versions(?:/(\d+))?)?", path):
            subject = unquote(match[1])
            if path.endswith("/versions"):
                self.register_schema(subject, **json.loads(body))
            schema_id = self.subjects[subject][int(match[2] or 0) - 1]
            identifiers = {"id": schema_id, "guid": str(uuid.UUID(int=schema_id)), "subject": subject}
            return 200, self.schemas[schema_id - 1] | identifiers | {
                "version": self.subjects[subject].index(schema_id) + 1
            }
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
