"""Starts Redis in common deployment topologies: Cluster, replication and Sentinel."""

import redis

from tests.support.stack import wait_until
from warmstart.demo.servers import HOST, ChildProcess, find_free_port, find_redis_executable, is_listening


def connect_admin(server):
    return redis.Redis(HOST, server.port)


def start_single_node_cluster(start_redis):
    server = start_redis("--cluster-enabled", "yes", "--cluster-port", find_free_port())
    connect_admin(server).execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    return server


def wait_for_cluster(server):
    wait_until(lambda: b"state:ok" in connect_admin(server).execute_command("CLUSTER", "INFO"), "the cluster")


def start_cluster(start_redis, node_count):
    bus_ports = [find_free_port() for _ in range(node_count)]
    nodes = [start_redis("--cluster-enabled", "yes", "--cluster-port", bus_port) for bus_port in bus_ports]
    for index, node in enumerate(nodes):
        connect_admin(node).execute_command(
            "CLUSTER", "ADDSLOTSRANGE", 16384 * index // node_count, 16384 * (index + 1) // node_count - 1
        )
        connect_admin(node).execute_command("CLUSTER", "MEET", HOST, nodes[0].port, bus_ports[0])
    for node in nodes:
        wait_for_cluster(node)
    return nodes


def start_hidden_cluster(start_redis):
    """Return the URL of a server that rejects CLUSTER and returns CROSSSLOT errors, like Redis Enterprise."""
    wait_for_cluster(server := start_single_node_cluster(start_redis))
    connect_admin(server).execute_command("ACL", "SETUSER", "default", "-cluster")
    return server.url


def start_replicated_pair(start_redis):
    """Return a primary and a replica that has finished its initial sync."""
    primary = start_redis("--repl-diskless-sync-delay", 0)
    replica = start_redis("--repl-diskless-sync-delay", 0, "--replicaof", HOST, primary.port)
    wait_until(lambda: connect_admin(replica).info("replication")["master_link_status"] == "up", "the replica")
    return primary, replica


class Sentinel(ChildProcess):
    """A Sentinel process that monitors `primary` under the name "main"."""

    def __init__(self, directory, primary, password):
        self.port = find_free_port()
        config_path = directory / "sentinel.conf"
        lines = [f"bind {HOST}", f"port {self.port}", f"dir {directory}", f"requirepass {password}"]
        lines += [f"sentinel monitor main {HOST} {primary.port} 1", "sentinel failover-timeout main 2000"]
        config_path.write_text("\n".join([*lines, "sentinel down-after-milliseconds main 1000\n"]))
        super().__init__([find_redis_executable(), config_path, "--sentinel"], directory / "sentinel.log")
        self.wait_until(lambda: is_listening(self.port), "Sentinel to start")
        self.admin = redis.Redis(HOST, self.port, password=password)
        self.wait_until(
            lambda: any(replica["master-port"] for replica in self.admin.sentinel_slaves("main")), "Sentinel's replica"
        )
