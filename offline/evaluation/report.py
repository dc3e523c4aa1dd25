"""Rendering of an evaluation as one self-contained HTML page."""

import base64
from collections.abc import Sequence
from html import escape
from pathlib import Path

import msgspec

from warmstart.common.errors import UserError
from warmstart.offline.evaluation import plots, tables
from warmstart.offline.evaluation.results import TASK_DESCRIPTIONS, Evaluation
from warmstart.offline.evaluation.tables import Table

HTML_FILE_NAME = "report.html"
JSON_FILE_NAME = "evaluation.json"
_PERSONALISATION_TEXT = (
    "Users were ranked from their whole history, from their latest like alone, and from up to three likes of items "
    "that training never saw. Here popularity means the list of a user without a history."
)
_HTML_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Warmstart evaluation</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 68rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h2 { margin: 2.5rem 0 .25rem; padding-top: 1rem; border-top: 1px solid #d8dce3 }
h3 { margin: 1.5rem 0 .25rem }
p { margin: .25rem 0 .75rem; color: #4a5261 }
img { width: 100%; margin-top: .75rem }
div { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #e8ebef }
th:first-child, td:first-child { text-align: left; white-space: normal }
td span { color: #6b7280; font-size: .85em }
.summary p { font-size: 1.1em; color: inherit }
.titles { table-layout: fixed; white-space: normal }
.titles th, .titles td { text-align: left; vertical-align: top }
summary { cursor: pointer; color: #0072b2 }
pre { white-space: pre-wrap }
</style>
<h1>Warmstart evaluation</h1>"""


def save_report(evaluation: Evaluation, input_notes: Sequence[str], output_directory: Path) -> Path:
    """Write the HTML page and the JSON results to `output_directory`, and return the page's path."""
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        (output_directory / JSON_FILE_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(evaluation)))
        (output_directory / HTML_FILE_NAME).write_text(
            render_report(evaluation, input_notes), "utf-8", errors="replace"
        )
    except OSError as error:
        raise UserError(f"Cannot write to {output_directory}: {error.strerror}. Choose another directory.") from None
    return output_directory / HTML_FILE_NAME


def render_report(evaluation: Evaluation, input_notes: Sequence[str]) -> str:
    """Return the HTML page. `input_notes` describe how the input files were read."""
    overview = tables.build_overview_table(evaluation.tasks)
    summary_html = "".join(_render_element("p", sentence) for sentence in evaluation.summary)
    page = [
        _HTML_HEAD,
        f'<section class="summary">{summary_html}</section>',
        *_render_examples(evaluation),
        _render_element("h2", overview.title),
        _render_element(
            "p",
            f"{evaluation.items:,} items, {evaluation.users:,} users and {evaluation.ratings:,} ratings; "
            f"seed {evaluation.seed}. Brackets, error bars and bands are 95% confidence intervals.",
        ),
        _render_table(overview),
        *(_render_element("p", note) for note in evaluation.notes),
    ]
    for name, (title, time_split_description, user_split_description) in TASK_DESCRIPTIONS.items():
        if results := [result for result in evaluation.tasks if result.task == name]:
            page += [
                _render_element("h2", title),
                _render_element("p", time_split_description if evaluation.split_at else user_split_description),
            ]
        for result in results:
            table = tables.build_task_table(result)
            page += [
                _render_element("h3", result.domain),
                _render_element("p", table.caption),
                _render_image(plots.plot_task(result), table.title),
            ]
            page.append(_render_details("All measures", _render_table(table)))
    if evaluation.personalisation:
        page += [_render_element("h2", "Do lists follow the history?"), _render_element("p", _PERSONALISATION_TEXT)]
    page += _render_titled_tables(tables.build_personalisation_tables(evaluation.personalisation))
    if evaluation.directions:
        page += [
            _render_element("h2", "The cross-domain paper's experiment"),
            _render_element(
                "p", "A fifth of the common users is tested. Training links a growing share of the others."
            ),
        ]
    for start in range(0, len(evaluation.directions), 2):
        direction_pair = evaluation.directions[start : start + 2]
        page.append(_render_image(plots.plot_transfer(direction_pair), "Recall@100 against the share of common users"))
        page += [
            _render_details(
                direction_table.title, _render_element("p", direction_table.caption) + _render_table(direction_table)
            )
            for direction_table in map(tables.build_transfer_table, direction_pair)
        ]
    if evaluation.regression:
        page.append(_render_element("h2", "The new-item paper's experiments"))
        page.append(
            _render_image(plots.plot_regression(evaluation.regression), "Residuals, and each feature's importance")
        )
        page += _render_titled_tables(tables.build_regression_tables(evaluation.regression))
    page += [_render_element("h2", "What was read"), _render_element("pre", "\n".join(input_notes)), "</html>\n"]
    return "\n".join(page)


def _render_examples(evaluation: Evaluation) -> list[str]:
    if not evaluation.examples:
        return []
    page = [
        _render_element("h2", "Example lists"),
        _render_element("p", "These users were sampled at random. A tick marks a right answer."),
    ]
    for table in map(tables.build_example_table, evaluation.examples):
        rows = ["".join(_render_element("th", name) for name in table.header)]
        rows += ["".join(_render_element("td", cell) for cell in row) for row in table.rows]
        page += [_render_element("h3", table.title), f'<table class="titles"><tr>{"</tr><tr>".join(rows)}</tr></table>']
    return page


def _render_titled_tables(titled_tables: Sequence[Table]) -> list[str]:
    return [
        _render_element("h3", table.title) + _render_element("p", table.caption) + _render_table(table)
        for table in titled_tables
    ]


def _render_element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def _render_table(table: Table) -> str:
    def render_cell(text: str) -> str:
        value, bracket, interval = text.partition("[")
        return f"<td>{escape(value)}{_render_element('span', bracket + interval) if bracket else ''}</td>"

    rows = [
        "".join(_render_element("th", name) for name in table.header),
        *("".join(map(render_cell, row)) for row in table.rows),
    ]
    return f"<div><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table></div>"


def _render_details(title: str, html: str) -> str:
    return f"<details>{_render_element('summary', title)}{html}</details>"


def _render_image(svg: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
