"""TLS contexts for clients that use `ssl`, with the same certificate checks in every Python version."""

import ssl

# Python 3.13 enables these by default. They reject a CA certificate without a key usage, as `openssl req -x509`
# creates it, which librdkafka and redis-cli accept. The chain and the host name are verified either way.
DISABLED_VERIFY_FLAGS = ssl.VERIFY_X509_STRICT


def create_context(
    ca_path: str | None, certificate_path: str | None = None, key_path: str | None = None
) -> ssl.SSLContext:
    """Return a client context from PEM files. Without `ca_path`, it trusts the system's CAs."""
    context = ssl.create_default_context(cafile=ca_path)
    context.verify_flags &= ~DISABLED_VERIFY_FLAGS
    if certificate_path:
        context.load_cert_chain(certificate_path, key_path)
    return context
