"""Utilities shared by all packages: error types, packed strings, spelling suggestions and TLS."""
