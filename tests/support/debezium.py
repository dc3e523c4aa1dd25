"""A private PostgreSQL, and Kafka Connect with Debezium connectors that capture its tables."""

import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.servers import ROOT, require_program, skip_or_fail
from tests.support.stack import wait_until
from warmstart.demo.servers import HOST, ChildProcess, find_free_port

DEBEZIUM_SCRIPT = ROOT / "scripts" / "debezium"
PARTITION_COUNT = 3
_USER = "postgres"


class PrivatePostgres:
    """A server from Debian's package, with logical replication enabled. It is deleted on exit."""

    def __enter__(self):
        executable = max(Path("/usr/lib/postgresql").glob("*/bin/postgres"), default=None)
        self._bin_directory = (executable or skip_or_fail("Debian's package postgresql is not installed")).parent
        self.port = find_free_port()
        # PostgreSQL refuses to run as root, and another account cannot enter pytest's temporary directory.
        account = {"user": "nobody"} if os.geteuid() == 0 else {}
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            directory.chmod(0o777)
            options = {"cwd": directory, **account}
            initdb = [self._bin_directory / "initdb", "--no-sync", "--auth=trust", "--encoding=UTF8", "-U", _USER]
            subprocess.run([*initdb, "data"], check=True, capture_output=True, **options)
            command = [executable, "-D", "data", "-h", HOST, "-p", self.port, "-k", "", "-F", "--wal_level=logical"]
            child = stack.enter_context(ChildProcess(command, directory / "postgres.log", **options))
            stack.callback(child.stop)  # a killed server would leak its shared memory
            child.wait_until(lambda: "ready to accept connections" in child.read_log(), "PostgreSQL to start")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def run_sql(self, script):
        """Run `script`, with each statement in its own transaction. Return the rows, as tuples of strings."""
        command = [self._bin_directory / "psql", "-XqAt", "-v", "ON_ERROR_STOP=1", "-h", HOST, "-p", str(self.port)]
        result = subprocess.run([*command, "-U", _USER], input=script, text=True, capture_output=True, check=False)
        assert result.returncode == 0, result.stderr
        return [tuple(line.split("|")) for line in result.stdout.splitlines()]


@contextmanager
def run_connectors(directory, kafka, postgres, connectors):
    """Run `connectors`, given as extra properties by topic prefix. Yields once all have finished their snapshots."""
    require_program("java")
    worker_properties = {
        "bootstrap.servers": kafka,
        "listeners": f"http://{HOST}:{find_free_port()}",
        "plugin.discovery": "service_load",
        "key.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        "offset.storage.file.filename": directory / "offsets",
    }
    paths = [_write_properties(directory / "worker.properties", worker_properties)]
    for index, (topic_prefix, extra_properties) in enumerate(connectors.items()):
        properties = {
            "name": topic_prefix,
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": HOST,
            "database.port": postgres.port,
            "database.user": _USER,
            "database.dbname": _USER,
            "plugin.name": "pgoutput",
            "slot.name": f"slot_{index}",
            "publication.name": f"publication_{index}",
            "topic.prefix": topic_prefix,
            "topic.creation.default.partitions": PARTITION_COUNT,
            "topic.creation.default.replication.factor": 1,
        }
        paths.append(_write_properties(directory / f"{topic_prefix}.properties", properties | extra_properties))
    with ChildProcess([DEBEZIUM_SCRIPT, "start", *paths], directory / "connect.log") as child:
        query = "SELECT pid FROM pg_stat_replication WHERE state = 'streaming'"
        wait_until(
            lambda: child.process.poll() is not None or len(postgres.run_sql(query)) == len(connectors),
            "the connectors to stream",
            300,
        )
        assert child.process.poll() is None, child.read_log()
        yield


def _write_properties(path, properties):
    path.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    return path
