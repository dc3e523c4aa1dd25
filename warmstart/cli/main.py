"""The command line's entry point. A command's module is imported only when it runs, so that --help is fast."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from warmstart import __version__
from warmstart.cli.configuration import SETTING_FIELDS, get_choices, load_settings
from warmstart.common.errors import Unavailable, UserError
from warmstart.common.suggestions import format_suggestion
from warmstart.schemas.settings import Settings

KAFKA_SETTINGS = [name for name in SETTING_FIELDS if name.startswith("kafka")]
TRAINING_SETTINGS = ["ranker", "default_domain", "positive", "scale", "encoder", "seed"]
SERVING_SETTINGS = [
    "list_size",
    "hide_seen",
    "new_days",
    "new_items",
    "history_size",
    "history_days",
    "impression_days",
    "erasure_days",
]
REDIS_SETTINGS = ["redis", "prefix"]
_METAVARS: dict[object, str] = {
    int: "N",
    float: "N",
    "model": "DIR",
    "redis": "URL",
    "kafka": "HOST:PORT",
    "http": "HOST:PORT",
}


class CommandParser(argparse.ArgumentParser):
    """An argument parser that raises `UserError` on bad arguments, with helpers for the shared flags."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def add_input_arguments(self, *kinds: str) -> None:
        """Add a file flag (--items, --ratings, ...) for each of `kinds`, or for all kinds if none is given."""
        help_texts = {
            "items": "the catalogue; training can do with the items that the ratings name",
            "ratings": "ratings and views",
            "pairs": "co-view counts; else they come from the ratings",
            "hierarchy": "the parents of categories and of items' parents",
        }
        for kind in kinds or help_texts:
            self.add_argument(
                f"--{kind}", nargs="+", action="extend", default=[], metavar="FILE", help=help_texts[kind]
            )

    def add_setting_arguments(self, names: Sequence[str], defaults: dict[str, Any]) -> None:
        """Add --config and a flag for each setting in `names`. `defaults` overrides the defaults shown in the help."""
        group = self.add_argument_group("settings", "Each can also come from WARMSTART_NAME or from the settings file.")
        group.add_argument("--config", metavar="FILE", help="the settings file (default: warmstart.toml)")
        for name in names:
            default = getattr(Settings(**defaults), name)
            help_text = SETTING_FIELDS[name].type.extra_json_schema["description"]
            options: dict[str, Any] = {
                "metavar": "|".join(get_choices(name)) or _METAVARS.get(name, _METAVARS.get(type(default), "VALUE"))
            }
            if isinstance(default, bool):
                options = {"nargs": "?", "const": "true", "metavar": "true|false"}
                default = str(default).lower()
            help_text += "" if default is None else f" (default: {default})"
            group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=help_text, **options)
        if "prefix" in names:  # hidden flags, so that a script can pass the same addresses to every command
            for name in {"kafka", "redis", "model"} - {*names}:
                group.add_argument(f"--{name}", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def build_parser() -> CommandParser:
    parser = CommandParser(prog="warmstart", description="Streaming recommendations for new users and new items.")
    parser.add_argument("--version", action="version", version=f"warmstart {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, settings: Sequence[str], **defaults: Any) -> CommandParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.allow_abbrev = False
        subparser.add_setting_arguments(settings, defaults)
        subparser.set_defaults(parser=subparser, defaults=defaults)
        return subparser

    demo = add_command("demo", "try everything on a private broker and Redis", TRAINING_SETTINGS, encoder="none")
    demo.add_input_arguments()
    demo.add_argument("--keep-running", action="store_true", help="stay up afterwards, and print the addresses")

    add_command("init", "make an empty model, for a site that has no data yet", ["model", *TRAINING_SETTINGS])

    train = add_command("train", "learn a model from files and make it current", [*TRAINING_SETTINGS, "keep_models"])
    train.add_input_arguments()
    train.add_argument("--out", dest="model", default=argparse.SUPPRESS, metavar="DIR", help="the directory of models")

    limit_settings = [
        "stored_lists",
        "max_domains",
        "max_items",
        "partitions",
        "session_seconds",
        "refresh_share",
        "settings_version",
    ]
    access_settings = ["http", "token", "log_format", "log_level", "schema_registry"]
    worker = add_command(
        "worker",
        "turn events into lists",
        ["model", *REDIS_SETTINGS, *KAFKA_SETTINGS, *access_settings, *SERVING_SETTINGS, *limit_settings],
    )
    worker.add_argument("--demo", action="store_true", help="let the console publish ratings and items")

    send = add_command("send", "publish files as events", ["prefix", *KAFKA_SETTINGS, "partitions", "default_domain"])
    send.add_input_arguments("items", "ratings")
    send.add_argument("--impressions", nargs="+", action="extend", default=[], metavar="FILE", help="one event a line")

    show = add_command("show", "print stored lists or a user's history, with titles", ["model", *REDIS_SETTINGS])
    show.add_argument("what", choices=["user", "history", "item", "popular"])
    show.add_argument("id", nargs="?", metavar="ID", help="the user or item; for popular, one list")
    show.add_argument("--json", action="store_true", help="print the stored values")

    evaluate = add_command(
        "evaluate", "measure the rankers on held-out parts of your files", [*TRAINING_SETTINGS[1:], "hide_seen"]
    )
    evaluate.add_input_arguments()
    evaluate.add_argument("--out", type=Path, required=True, metavar="DIR", help="the directory for the report")
    evaluate.add_argument("--split-at", metavar="DATE", help="train on what came before (default: the last fifth)")
    evaluate.add_argument("--papers", action="store_true", help="also repeat the experiments of the two papers")

    retrain = add_command("retrain", "train again from what Redis holds", ["model", *REDIS_SETTINGS, "keep_models"])
    retrain.add_argument("--every", type=float, metavar="HOURS", help="keep running, and retrain at this interval")
    retrain.add_argument("--force", action="store_true", help="go on in spite of a backlog, less data or a worse score")

    model = add_command("model", "list model versions, or change the current one", ["model"])
    model.add_argument("action", choices=["list", "use", "rollback"])
    model.add_argument("version", nargs="?", help="the version to use")

    results = add_command("results", "print each list's and variant's take rate and lift", ["model", *REDIS_SETTINGS])
    results.add_argument("--since", metavar="DATE", help="count only later impressions, as from an experiment's start")
    results.add_argument("--json", action="store_true", help="print JSON")

    export = add_command(
        "export", "write the ratings, impressions and items in Redis to files", ["model", *REDIS_SETTINGS]
    )
    export.add_argument("--out", type=Path, required=True, metavar="DIR", help="the directory for the files")
    export.add_argument("--user", metavar="ID", help="only this user's events, and their items")

    for name, id_metavar, summary in (
        ("forget", "USER", "erase a user"),
        ("block", "ITEM", "keep an item out of every list, whatever later events say"),
        ("unblock", "ITEM", "lift a block"),
    ):
        removal = add_command(name, f"{summary}, and wait until that is so", [*REDIS_SETTINGS, *KAFKA_SETTINGS])
        removal.add_argument("id", metavar=id_metavar)
        removal.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="how long to wait (600)")
        if id_metavar == "ITEM":
            removal.add_argument("--force", action="store_true", help="accept an item that is not known yet")

    wait_for_removals = add_command(
        "wait-for-removals", "wait until a restored Redis is safe for readers", [*REDIS_SETTINGS, *KAFKA_SETTINGS]
    )
    wait_for_removals.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="how long to wait (600)"
    )

    dead_letters = add_command(
        "dead-letters",
        "list unusable events, or send them again",
        [*REDIS_SETTINGS, *KAFKA_SETTINGS, "schema_registry"],
    )
    dead_letters.add_argument("action", choices=["list", "resend"])
    dead_letters.add_argument("--limit", type=int, default=50, metavar="N", help="how many of the newest to list (50)")
    dead_letters.add_argument("--json", action="store_true", help="list as JSON Lines")
    return parser


def run_command(arguments: Sequence[str] | None) -> None:
    """Parse `arguments` (default: `sys.argv`), load the settings and run the selected command."""
    options, unknown_arguments = build_parser().parse_known_args(arguments)
    if unknown_arguments:
        flag = unknown_arguments[0].split("=")[0]  # drop the value, which may be a password
        hint = format_suggestion(flag, options.parser._option_string_actions) if flag.startswith("-") else ""
        raise UserError(f"Unknown argument {flag}.{hint}")
    flags = {name: value for name, value in vars(options).items() if name in SETTING_FIELDS}
    settings = load_settings(flags, os.environ, options.config, **options.defaults)
    module_name = {"unblock": "block"}.get(options.command, options.command.replace("-", "_"))
    importlib.import_module(f"warmstart.cli.commands.{module_name}").run(settings, options)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. Exits with status 2 on a user error or an unavailable server, and 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        run_command(arguments)
    except UserError as error:
        print(f"warmstart: {error}", file=sys.stderr)
        sys.exit(2)
    except Unavailable as error:
        cause = str(error).rstrip(".")
        print(f"warmstart: {cause}. Check that the server is up and that the settings are correct.", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # e.g. when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
