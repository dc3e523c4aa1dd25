import socket
import ssl
import subprocess

import pytest

from tests.support.redis_servers import connect_admin, wait_for_cluster
from tests.support.servers import require_program
from warmstart.common import tls
from warmstart.demo.servers import HOST, find_free_port
from warmstart.schemas.settings import Settings
from warmstart.store.redis.client import RedisClient, RedisUnavailable


def create_server_options(directory, subject_name):
    """Write ca.pem and a certificate for `subject_name` to `directory`. Return the Redis options that use them."""
    key_options = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    (directory / "names").write_text(f"subjectAltName={subject_name}")
    for command in (
        f"req -x509 {key_options} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"req {key_options} -subj /CN=server -keyout server.key -out request",
        "x509 -req -in request -CA ca.pem -CAkey ca.key -set_serial 1 -extfile names -out server.pem",
    ):
        subprocess.run([require_program("openssl"), *command.split()], cwd=directory, check=True, capture_output=True)
    key_files = ["--tls-cert-file", directory / "server.pem", "--tls-key-file", directory / "server.key"]
    return ["--tls-auth-clients", "no", *key_files]


def test_cluster_node_announced_by_ip_address_is_verified_against_url_host(tmp_path, start_redis):
    port = find_free_port()
    cluster_options = ["--cluster-enabled", "yes", "--cluster-port", find_free_port(), "--cluster-announce-ip", HOST]
    cluster_options += ["--tls-cluster", "yes", "--tls-ca-cert-file", tmp_path / "ca.pem"]
    server = start_redis("--tls-port", port, *cluster_options, *create_server_options(tmp_path, "DNS:localhost"))
    admin = connect_admin(server)
    admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    wait_for_cluster(server)
    client = RedisClient(Settings(redis=f"rediss://localhost:{port}?ssl_ca_certs={tmp_path / 'ca.pem'}"))
    client.set_many(["key"], [b"value"])
    assert client.is_cluster
    assert client.get_many(["key"]) == [b"value"]

    # A certificate from the same authority that has neither name is still rejected.
    (tmp_path / "names").write_text("subjectAltName=DNS:other.invalid")
    command = "x509 -req -in request -CA ca.pem -CAkey ca.key -set_serial 2 -extfile names -out other.pem"
    subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    admin.config_set("tls-cert-file", str(tmp_path / "other.pem"))
    admin.client_kill_filter(_type="normal", skipme=True)
    with pytest.raises(RedisUnavailable):
        client.execute("GET", "key")


def test_default_openssl_ca_is_trusted_and_host_name_is_verified(tmp_path, start_redis):
    port = find_free_port()
    ca_path = str(tmp_path / "ca.pem")
    start_redis("--tls-port", port, *create_server_options(tmp_path, f"IP:{HOST}"))

    def perform_handshake(context, host_name):
        with socket.create_connection((HOST, port)) as tcp_socket:
            context.wrap_socket(tcp_socket, server_hostname=host_name).close()

    perform_handshake(tls.create_context(ca_path), HOST)
    assert RedisClient(Settings(redis=f"rediss://{HOST}:{port}?ssl_ca_certs={ca_path}")).execute("PING")
    strict_context = tls.create_context(ca_path)
    strict_context.verify_flags |= ssl.VERIFY_X509_STRICT  # the default in Python 3.13
    for context, host_name in (
        (strict_context, HOST),
        (tls.create_context(ca_path), "127.0.0.2"),
        (tls.create_context(None), HOST),
    ):
        with pytest.raises(ssl.SSLCertVerificationError):
            perform_handshake(context, host_name)
