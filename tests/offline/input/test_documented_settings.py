import re

import pytest

from tests.support.input_files import parse_settings
from tests.support.servers import ROOT
from warmstart.worker.sources.translator import Translator


def read_docs_page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def parse_settings_examples(name):
    return [parse_settings(block) for block in re.findall(r"(?s)```toml\n(.*?)```", read_docs_page(name))]


def test_documented_file_settings_are_valid():
    columns, types, declared, scales, groups, public = parse_settings_examples("files")
    declared.validate_type_references()
    assert (types.files.types["dislike"], public.files.get_unrated_values()) == (1, (0,))
    assert columns.files.items["categories"] == ["department", "keywords"]
    assert scales.domains["videos"].positive == 1
    assert groups.files.groups[1].items == {"title": "original_title"}


@pytest.mark.parametrize(
    ("example_index", "expected"),
    [(0, b'"rating":5'), (1, b'"value":19.0'), (2, b'"regions":["uk"],"price":9.5'), (3, b'"2027-01-31T00:00:00Z"')],
)
def test_documented_sources_translate_documented_events(example_index, expected):
    (source,) = parse_settings_examples("sources")[example_index].sources
    event = re.findall(r"(?m)^`(\{.*\})`:$", read_docs_page("sources"))[example_index]
    assert expected in Translator(source, None)(event.encode(), b'{"id": 7}')[0]
