"""Runs `warmstart worker --demo` as a child process and polls its status over HTTP."""

import http.client
import json
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from warmstart.cli.configuration import ENV_PREFIX
from warmstart.cli.main import SERVING_SETTINGS
from warmstart.demo.servers import ChildProcess
from warmstart.schemas.settings import Settings

_FORWARDED_SETTINGS = ["model", "kafka", "redis", "prefix", "http", "max_domains", *SERVING_SETTINGS]


def format_flags(settings: Settings, *names: str) -> list[str]:
    """Return `--name=value` arguments for the settings in `names`, omitting those that are None."""
    values = {name: getattr(settings, name) for name in names}
    texts = {name: str(value).lower() if isinstance(value, bool) else value for name, value in values.items()}
    return [f"--{name.replace('_', '-')}={text}" for name, text in texts.items() if text is not None]


class DemoWorker(ChildProcess):
    """A worker run in `directory`, without the user's variables or settings file, which may name real servers."""

    def __init__(self, settings: Settings, directory: Path) -> None:
        self.settings = settings
        command = [
            sys.executable,
            "-P",
            "-m",
            "warmstart",
            "worker",
            "--demo",
            *format_flags(settings, *_FORWARDED_SETTINGS),
        ]
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
        super().__init__(command, directory / "worker.log", cwd=directory, env=environment)

    def get_status(self) -> dict[str, Any]:
        """Return the body of /status, or {} if the worker cannot be reached."""
        try:
            with closing(http.client.HTTPConnection(self.settings.http, timeout=30)) as connection:
                connection.request("GET", "/status")
                return json.load(connection.getresponse())
        except (OSError, http.client.HTTPException):
            return {}

    def wait_until_idle(self) -> None:
        """Wait until `lag`, `pending` and `refreshing` are all 0. Times out only if the status stops changing."""
        status: dict[str, Any] = {}

        def has_status_changed() -> bool:
            nonlocal status
            previous_status = status
            status = self.get_status()
            return status != previous_status

        while not status.get("lag") == status.get("pending") == status.get("refreshing") == 0:
            self.wait_until(has_status_changed, f"the worker, whose status is {status or 'unknown'}")
