"""Tests TLS, SASL and ACL users on private servers."""

import subprocess

import pytest
import redis

from tests.support.servers import PrivateKafka, require_program
from tests.support.stack import Stack
from warmstart.demo.servers import HOST, find_free_port

pytestmark = pytest.mark.slow

KAFKA_SECRET = "kafka-s3cret"
REDIS_SECRET = "redis-s3cret"
WRONG_SECRET = "wrong-s3cret"
# As documented in docs/servers.md.
REDIS_PERMISSIONS = "+@read +@write +@scripting +@connection +time -@dangerous +info"


@pytest.fixture(scope="module")
def pem_path(tmp_path_factory):
    """A PEM file with a self-signed certificate for loopback and its private key."""
    directory = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -keyout key -out certificate -addext"
    command = [require_program("openssl"), *request.split(), f"subjectAltName=IP:{HOST}"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    (directory / "both.pem").write_text((directory / "key").read_text() + (directory / "certificate").read_text())
    return directory / "both.pem"


@pytest.fixture(scope="module")
def broker(real_kafka, tmp_path_factory, pem_path):
    login = "org.apache.kafka.common.security.{}LoginModule required {};"
    scram = login.format("scram.Scram", "")
    plain = login.format("plain.Plain", f'user_app="{KAFKA_SECRET}"')
    properties = {
        "group.min.session.timeout.ms": 6000,  # Kafka's default
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": pem_path,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": pem_path.with_name("certificate"),
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
    }
    for listener in ("sasl_ssl", "sasl_plaintext"):
        for mechanism, module in (("plain", plain), ("scram-sha-256", scram), ("scram-sha-512", scram)):
            properties[f"listener.name.{listener}.{mechanism}.sasl.jaas.config"] = module
    listeners = ["SSL", "SASL_SSL", "SASL_PLAINTEXT"]
    with PrivateKafka(tmp_path_factory.mktemp("kafka"), properties, {"app": KAFKA_SECRET}, listeners) as node:
        yield node


def test_all_authentication_methods_work_and_no_password_is_logged(
    broker, pem_path, start_redis, tmp_path, prefix, model_directory
):
    port = find_free_port()
    tls = ["--tls-port", port, "--tls-cert-file", pem_path, "--tls-key-file", pem_path, "--tls-auth-clients", "no"]
    server = start_redis(*tls, "--requirepass", "admin")
    admin = redis.Redis(HOST, server.port, password="admin")
    admin.execute_command("ACL", "SETUSER", "app", "on", f">{REDIS_SECRET}", f"~{prefix}:*", *REDIS_PERMISSIONS.split())
    url = f"rediss://app:{REDIS_SECRET}@{HOST}:{port}?ssl_ca_certs={pem_path}"
    credentials = {"kafka_user": "app", "kafka_password": KAFKA_SECRET}
    auth_settings = [
        {"kafka": broker.addresses["SSL"], "kafka_ca": pem_path, "kafka_certificate": pem_path},
        {"kafka": broker.addresses["SASL_SSL"], "kafka_ca": pem_path, "kafka_sasl": "PLAIN"} | credentials,
        {"kafka": broker.addresses["SASL_SSL"], "kafka_ca": pem_path, "kafka_sasl": "SCRAM-SHA-512"} | credentials,
        {"kafka": broker.addresses["SASL_PLAINTEXT"], "kafka_sasl": "SCRAM-SHA-256"} | credentials,
    ]
    (tmp_path / "ratings.csv").write_text("user_id,item_id,rating\nsent,b1,5\n")
    with Stack(tmp_path, broker.address, url, prefix, model_directory, client=admin) as stack:
        workers = [stack.start_worker(ready=False, **settings) for settings in auth_settings]
        for worker in workers:
            worker.wait_until(
                lambda w=worker: "ratings agent has 1 " in w.read_log() and w.is_ready(),
                "all workers to join the group",
            )
        for partition in range(4):
            stack.produce("ratings", {"user_id": partition, "item_id": "b1"}, partition=partition)
            stack.produce("ratings", b"{", partition=partition)
        output = stack.run_command("send", "--ratings", "ratings.csv", **auth_settings[2])
        assert all(stack.wait_until_idle().read_user_list(name, "films") for name in ("sent", 0, 1, 2, 3))
        assert len(stack.read_dead_letters()) >= 4
        output += stack.run_command("forget", "sent", **auth_settings[1])

        start_arguments = ("worker", "--http", f"{HOST}:0")
        kafka_error = stack.run_command(
            *start_arguments, status=2, **auth_settings[2] | {"kafka_password": WRONG_SECRET}
        )
        assert "uthentication" in kafka_error
        redis_error = stack.run_command(*start_arguments, status=2, redis=url.replace(REDIS_SECRET, WRONG_SECRET))
        assert "invalid username-password" in redis_error
        assert "session_seconds (2)" in stack.run_command(*start_arguments, status=2, session_seconds=2)
        tls_error = stack.run_command("show", "popular", status=2, redis=url.partition("?")[0])
        assert "CERTIFICATE_VERIFY_FAILED" in tls_error
        output += kafka_error + redis_error + tls_error
        server.kill()
        output += "".join(
            worker.http_get(path)[1] + worker.read_log() for worker in workers for path in ("/status", "/metrics")
        )
        assert "s3cret" not in output
