import re
import subprocess
import sys

import pytest

from tests.support.servers import ROOT
from warmstart.cli.configuration import SETTING_FIELDS, load_settings
from warmstart.cli.main import main
from warmstart.common.errors import UserError


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_precedence_is_flag_then_environment_then_file(working_directory):
    (working_directory / "warmstart.toml").write_text('prefix = "file"\nlist_size = 1\nnew_days = 1\n', "utf-8-sig")
    settings = load_settings({"prefix": "flag"}, {"WARMSTART_PREFIX": "variable", "WARMSTART_LIST_SIZE": "2"}, None)
    assert (settings.prefix, settings.list_size, settings.new_days, settings.new_items) == ("flag", 2, 1, 5000)


def test_text_values_parse_as_pairs_tables_and_booleans():
    variables = {
        "WARMSTART_SCALE": "0, 10",
        "WARMSTART_DOMAINS": '{"a": {"positive": 7}}',
        "WARMSTART_HIDE_SEEN": "false",
    }
    settings = load_settings({"token": "007"}, variables | {"WARMSTART_SERVICE_HOST": "set by Kubernetes"}, None)
    assert (settings.scale, settings.domains["a"].positive, settings.hide_seen) == ((0, 10), 7, False)
    assert settings.token == "007" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("list-size = 3", "Did you mean list_size"),
        ("[domains.books]\npositiv = 3", "Did you mean positive"),
        ("list_size = 0", "list_size in warmstart.toml: Expected `int` >= 1"),
        ('ranker = "best"', "Choose from blend, paper"),
        ('prefix = "a b"', "Invalid setting prefix"),
        ('[[sources]]\ntopic = "a"\n[[sources]]\ntopic = "a"', "two sources read the topic a"),
        ('default_domain = "Books"', "lower-case letters"),
        ("prefix = ", "not valid TOML"),
    ],
)
def test_invalid_settings_file_error_names_cause(working_directory, text, message):
    (working_directory / "warmstart.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings({}, {}, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["worker", "--kafka-pasword=hunter2"], "Did you mean --kafka-password?"),
        (["model", "list"], "No model in model"),
        (["show", "popular", "--config", "absent.toml"], "Cannot read the settings file absent.toml"),
        ([], "required: COMMAND"),
    ],
)
def test_user_error_prints_one_line_and_exits_with_status_2(capsys, arguments, message):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert (exit_info.value.code, message in line, "hunter2" in line) == (2, True, False)


TRAINING_ONLY_MODULES = (
    "warmstart.offline gensim statsmodels pandas polars lightgbm matplotlib onnx safetensors huggingface_hub"
)


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [
        ("warmstart.cli.main", {"numpy", "redis", "rich"}),
        ("warmstart.cli.commands.worker", {*TRAINING_ONLY_MODULES.split(), "onnxruntime"}),
    ],
)
def test_startup_modules_avoid_heavy_imports(module, forbidden_modules):
    loaded_modules = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True
    )
    assert module in loaded_modules.split()
    assert not forbidden_modules & set(loaded_modules.split())


def test_settings_manual_matches_help_texts():
    manual = (ROOT / "docs/settings.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \|(.*)$", manual, re.MULTILINE))
    assert rows.keys() == SETTING_FIELDS.keys()
    assert [
        name for name, row in rows.items() if SETTING_FIELDS[name].type.extra_json_schema["description"] not in row
    ] == []
