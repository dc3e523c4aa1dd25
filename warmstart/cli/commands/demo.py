"""`warmstart demo`: train, start a worker on private servers, and show what it does."""

import shlex
import shutil
import signal
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

from warmstart import sample
from warmstart.cli.commands import send, train
from warmstart.cli.configuration import DEFAULT_SETTINGS_FILE
from warmstart.cli.main import SERVING_SETTINGS
from warmstart.cli.publishing import Publisher
from warmstart.cli.terminal import escape_unprintable
from warmstart.common.errors import UserError
from warmstart.demo.servers import HOST, MockBroker, PrivateRedis, find_free_port
from warmstart.demo.tour import EVENT_TYPES_TOML, Tour
from warmstart.demo.worker_process import DemoWorker, format_flags
from warmstart.ranking.model import versions
from warmstart.schemas.settings import Settings, Training

_INPUT_OPTIONS = ("items", "ratings", "pairs", "hierarchy")
# The demo uses only these of the user's settings. The others name real servers or describe other data.
_SAMPLE_SETTINGS = ["ranker", "encoder", "seed", *SERVING_SETTINGS]
_USER_FILE_SETTINGS = [*Training.__struct_fields__, "files", "max_domains", *SERVING_SETTINGS]


def run(settings: Settings, options: Namespace) -> None:
    has_user_files = any(getattr(options, name) for name in _INPUT_OPTIONS)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda signal_number, _: sys.exit(128 + signal_number))  # so that cleanup runs
    with (
        tempfile.TemporaryDirectory(prefix="warmstart-demo-") as name,
        PrivateRedis(directory := Path(name)) as redis,
        MockBroker(directory) as broker,
    ):
        inherited_settings = {
            name: getattr(settings, name) for name in (_USER_FILE_SETTINGS if has_user_files else _SAMPLE_SETTINGS)
        }
        settings = Settings(
            model=str(directory / "model"),
            kafka=broker.address,
            redis=redis.url,
            http=f"{HOST}:{find_free_port()}",
            **inherited_settings,
        )
        if has_user_files:
            print("Training on your files.", flush=True)
        else:
            print("Training on a generated sample: every title, author and user is made up.", flush=True)
            (directory / DEFAULT_SETTINGS_FILE).write_text(EVENT_TYPES_TOML)  # read by the worker
            vars(options).update(
                {name: [str(path)] for name, path in sample.generate_sample().write_files(directory).items()}
            )
        print("A first run also compiles the ranking code.", flush=True)
        train.run(settings, options)

        print("\nStarting a worker, with a private Redis and an in-memory Kafka broker.", flush=True)
        with DemoWorker(settings, directory) as worker:
            worker.wait_until_idle()
            if options.ratings:
                send.run(settings, Namespace(items=[], ratings=options.ratings, impressions=[]))
                worker.wait_until_idle()
            with Publisher(settings) as publisher:
                tour = Tour(worker, versions.load_model(Path(settings.model)), publisher)
                console_parameters = tour.run(None if has_user_files else sample.COLD_START_USER)
                if not has_user_files:
                    tour.show_purchases("books")
            if options.keep_running:
                _run_until_interrupted(worker, console_parameters)
            else:
                print("That is all. With --keep-running the demo stays up, and you can try the console.")


def _run_until_interrupted(worker: DemoWorker, console_parameters: dict[str, str]) -> None:
    """Print the servers' addresses and wait for Ctrl-C. Raises `UserError` if the worker exits first."""
    settings = worker.settings
    program = "warmstart" if shutil.which("warmstart") == sys.argv[0] else Path(sys.executable).with_name("warmstart")
    show_command = [
        str(program),
        "show",
        *format_flags(settings, "prefix", "redis", "model"),
        "user",
        console_parameters["user"],
    ]
    send_command = [str(program), "send", *format_flags(settings, "prefix", "kafka"), "--ratings", "FILE"]
    print(
        "The demo is still running. Ctrl-C stops it and deletes its data.\n",
        f"  console  http://{settings.http}/#{urlencode(console_parameters)}",
        f"  Kafka    {settings.kafka}",
        f"  Redis    {settings.redis}",
        f"  log      {worker.log_path}\n",
        *(f"  {escape_unprintable(shlex.join(command))}" for command in (show_command, send_command)),
        sep="\n",
        flush=True,
    )
    with suppress(KeyboardInterrupt):
        while (exit_status := worker.process.poll()) is None:
            time.sleep(0.2)  # poll: with Polars's SIGINT handler, a blocking wait would be restarted
        raise UserError(f"The worker exited with status {exit_status}. Its log ends:\n{worker.read_log()[-3000:]}")
