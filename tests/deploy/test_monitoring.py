"""Tests the alert rules and the dashboard against a real Prometheus that scrapes a real worker."""

import http.client
import itertools
import json
import math
import re
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.servers import ROOT, require_program
from tests.support.stack import wait_until
from warmstart.demo.servers import HOST, ChildProcess, find_free_port

DEPLOY_DIRECTORY = ROOT / "deploy"
RULE_TESTS_PATH = Path(__file__).with_name("alerts_test.yml")
ALERT_RULES = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY_DIRECTORY / "grafana/dashboard.json").read_text())["panels"]


@pytest.fixture(scope="module")
def query_prometheus(site, tmp_path_factory):
    """A function that runs a PromQL query and returns the labels of the series with finite values.

    Prometheus uses the shipped configuration, except for the worker's address and the intervals.
    """
    directory = tmp_path_factory.mktemp("prometheus")
    address = f"{HOST}:{find_free_port()}"
    config = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY_DIRECTORY / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [site.worker.address]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))

    def run_query(expression):
        try:
            with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
                connection.request("GET", f"/api/v1/query?{urlencode({'query': expression})}")
                response = connection.getresponse()
                assert response.status in (200, 503), response.read()
                results = json.load(response)["data"]["result"] if response.status == 200 else []
        except ConnectionError:
            return []
        return [series["metric"] for series in results if math.isfinite(float(series["value"][1]))]

    path_flags = [f"--config.file={directory / 'prometheus.yml'}", f"--storage.tsdb.path={directory / 'data'}"]
    with ChildProcess(
        [require_program("prometheus"), f"--web.listen-address={address}", *path_flags], directory / "log"
    ) as server:
        server.wait_until(lambda: run_query("warmstart_ready == 1"), "the first scrape")
        yield run_query


def test_every_alert_rule_passes_promtool_unit_tests():
    result = subprocess.run(
        [require_program("promtool"), "test", "rules", RULE_TESTS_PATH], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert {rule["alert"] for rule in ALERT_RULES} == set(re.findall(r'alertname="(\w+)"', RULE_TESTS_PATH.read_text()))


def test_metrics_pass_promtool_lint_and_are_documented(site):
    text = site.worker.http_get("/metrics")[1]
    result = subprocess.run(
        [require_program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    documented = re.findall(r"^\| `(warmstart_\w+)", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert set(documented) == set(re.findall(r"# TYPE (warmstart_\w+)", text))


def test_every_series_in_alert_rules_exists(query_prometheus):
    selectors = {
        match for rule in ALERT_RULES for match in re.findall(r"(?:warmstart_\w+|up\b)(?:{.*?})?", rule["expr"])
    }
    assert len(selectors) >= len(ALERT_RULES)
    assert [selector for selector in selectors if not query_prometheus(selector)] == []


def test_dead_letter_fires_only_dead_letter_alert(site, query_prometheus):
    site.publish_items({"item_id": ""}).wait_until_idle()
    wait_until(lambda: query_prometheus('ALERTS{alertstate="firing", kind="items"}'), "the alert")
    assert {alert["alertname"] for alert in query_prometheus('ALERTS{alertstate="firing"}')} == {"WarmstartDeadLetters"}


def test_dashboard_queries_return_finite_values_with_legend_labels(site, query_prometheus):
    (source,) = yaml.safe_load((DEPLOY_DIRECTORY / "grafana/datasource.yml").read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in PANELS} == {source["uid"]}
    targets = [target for panel in PANELS for target in panel["targets"]]
    film_numbers = itertools.count(1)

    def poll_target(target):
        series = query_prometheus(target["expr"].replace("$__rate_interval", "1m"))
        if not series:  # rates need events between two scrapes
            site.publish_ratings({"user_id": "watched", "item_id": f"f{next(film_numbers)}"}).wait_until_idle()
        return series

    for target in targets:
        labels = wait_until(lambda target=target: poll_target(target), target["expr"], 60)[0]
        assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= labels.keys()
