"""Tests docker-compose.yml without a container engine, by running its commands as local processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.servers import ROOT, require_program
from tests.support.stack import Stack, wait_until
from warmstart.demo.servers import ChildProcess

pytestmark = pytest.mark.slow

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_compose_file_is_valid():
    plugin_check = shutil.which("docker") and subprocess.run(["docker", "compose", "version"], capture_output=True)
    compose = (
        ["docker", "compose"] if plugin_check and plugin_check.returncode == 0 else [require_program("docker-compose")]
    )
    subprocess.run([*compose, "config", "--quiet"], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", [name for name in SERVICES if "ports" in SERVICES[name]])
def test_service_binds_loopback_and_has_health_check_and_mounted_files(name):
    service = SERVICES[name]
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    assert service["healthcheck"]["test"]
    assert all((ROOT / volume.split(":")[0]).exists() for volume in service["volumes"] if volume.startswith("./"))


def test_service_commands_train_serve_and_retrain(tmp_path, real_kafka, start_redis, prefix):
    redis = start_redis(*SERVICES["redis"]["command"][1:])
    (data_directory := tmp_path / "data").mkdir()
    with Stack(tmp_path, real_kafka, redis.url, prefix, tmp_path / "model") as stack:
        search_path = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / "deploy"), os.environ["PATH"]])
        options = {"cwd": data_directory, "env": stack.build_environment() | {"PATH": search_path}}
        assert "generated sample" in subprocess.check_output(SERVICES["train"]["command"], text=True, **options)
        assert "a model already" in subprocess.check_output(SERVICES["train"]["command"], text=True, **options)

        assert SERVICES["worker"]["command"][:3] == ["warmstart", "worker", "--http"]
        worker = stack.start_worker()
        assert len(stack.wait_until_idle().read_user_list("ana", "lectures")["items"]) == 30
        health_check_command = [
            part.replace("127.0.0.1:8080", worker.address) for part in SERVICES["worker"]["healthcheck"]["test"]
        ]
        subprocess.run(health_check_command[1:], check=True, **options)

        with ChildProcess(
            [*SERVICES["retrain"]["command"][:-1], "0.001"], tmp_path / "retrain.log", **options
        ) as retrain:
            retrain.wait_until(lambda: (worker.get_status() or {}).get("model", "1") != "1", "a second model", 300)
        wait_until(lambda: stack.read_user_list("ana", "lectures")["model"] != "1", "lists from the second model")
        assert list(data_directory.iterdir()) == []  # the containers mount it read-only
