"""`warmstart model`: list model versions, or change the current one."""

from argparse import Namespace
from pathlib import Path

from warmstart.cli.terminal import print_table
from warmstart.common.errors import UserError
from warmstart.ranking.model import versions
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import format_time


def run(settings: Settings, options: Namespace) -> None:
    directory = Path(settings.model)
    if (options.action == "use") != (options.version is not None):
        raise UserError("`warmstart model use` takes a version, and `list` and `rollback` take none.")
    current = versions.get_current_version(directory)
    if options.action == "list":
        rows = [
            (version, "*" if version == current else "", *_describe_version(directory, version))
            for version in versions.list_versions(directory)
        ]
        print_table(f"Models in {directory}", ["version", "current", "trained", "ranker", "domains"], rows)
        return
    if options.action == "use":
        versions.activate_version(directory, options.version)
    else:
        versions.roll_back(directory)
    current = versions.get_current_version(directory)
    print(f"Model {current} is current. Workers that read {directory} switch to it automatically.")


def _describe_version(directory: Path, version: str) -> tuple[str, str, str]:
    """Return the training time, ranker and domains of `version`, or the error if its manifest is unreadable."""
    try:
        description = versions.read_manifest(directory, version).description
    except UserError as error:
        return "", "", str(error)
    return (
        format_time(description.trained_at // 1000 * 1000),
        description.training.ranker,
        ", ".join(description.domains),
    )
