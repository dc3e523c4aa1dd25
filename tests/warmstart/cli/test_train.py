import io

import pytest
from rich.console import Console

from warmstart.cli.main import main
from warmstart.offline.training.progress import Progress
from warmstart.ranking.model import versions


def run_train(directory, items, *options):
    (directory / "items.csv").write_text(f"item_id,domain\n{items}")
    main(["train", "--items", str(directory / "items.csv"), "--out", str(directory / "model"), *options])
    return versions.load_model(directory / "model")


def test_train_adds_current_version_and_prunes_old_versions(tmp_path, capsys):
    for _ in range(3):
        model = run_train(tmp_path, "b1,books\n", "--keep-models", "2")
    assert (model.version, versions.list_versions(tmp_path / "model")) == ("3", ["2", "3"])
    summary = capsys.readouterr().out
    assert "books: no positive ratings" in summary
    assert "Model 3 is current" in summary


def test_train_accepts_ratings_only_and_rejects_mostly_unmatched_file(tmp_path, capsys):
    (tmp_path / "ratings.csv").write_text("user,item,rating\na,01,5\na,02,4\nb,01,5\n")
    ratings = "--ratings", str(tmp_path / "ratings.csv")
    main(["train", *ratings, "--out", str(tmp_path / "model")])
    assert "In all: 2 items, and 3 ratings and views by 2 users." in capsys.readouterr().out
    with pytest.raises(SystemExit):
        run_train(tmp_path, "1,books\n02,books\n", *ratings)
    assert "leading zeros" in capsys.readouterr().err
    assert versions.list_versions(tmp_path / "model") == ["1"]


def test_default_domain_comes_from_setting_or_previous_model(tmp_path):
    assert run_train(tmp_path, "b1,books\n").description.default_domain == "books"
    assert run_train(tmp_path, "b1,books\nf1,films\nx,\n").get_item(2).domain == "books"
    assert run_train(tmp_path, "b1,books\nx,\n", "--default-domain", "maps").get_item(1).domain == "maps"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bars_are_shown_only_on_terminal(is_terminal):
    output = io.StringIO()
    with Progress(Console(file=output, force_terminal=is_terminal, force_interactive=is_terminal)).track_step(
        "Counting", 2
    ) as advance:
        advance(1)
    assert ("Counting" in output.getvalue()) == is_terminal
