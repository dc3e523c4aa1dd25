"""Runs the examples in the docs, with only the addresses and the key prefix substituted."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress

import redis

from tests.support.servers import ROOT, require_program, skip_or_fail


def extract_code_blocks(page, language):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    return [code for block_language, code in blocks if block_language == language]


def run_example(site, command, code, **options):
    environment = os.environ | {"REDIS_URL": site.settings["redis"], "no_proxy": "*"}
    code = code.replace("warmstart:", f"{site.prefix}:").replace("127.0.0.1:8080", site.worker.address)
    return subprocess.check_output(command, input=code, text=True, env=environment, timeout=60, **options)


def assert_example_prints_lists(site, command, code, **options):
    assert run_example(site, command, code, **options).split() == site.read_user_list("ana", "lectures")["items"]
    unknown_user_code = code.replace('"ana"', '"stranger"')
    assert (
        run_example(site, command, unknown_user_code, **options).split() == site.read_json("popular:lectures")["items"]
    )


def test_redis_cli_example_reads_user_list(site):
    require_program("redis-cli")
    (code,) = extract_code_blocks("reading.md", "sh")
    value = json.loads(run_example(site, ["sh"], code))
    assert value["items"] == site.read_user_list("ana", "lectures")["items"]
    assert value.keys() == json.loads(*extract_code_blocks("reading.md", "json")).keys()


def test_python_example_reads_user_and_fallback_lists(site):
    assert_example_prints_lists(site, [sys.executable], *extract_code_blocks("reading.md", "python"))


def test_node_example_reads_user_and_fallback_lists(site):
    node_directory = ROOT / ".node"
    if not (node_directory / "node_modules/redis").exists():
        skip_or_fail("needs Node's Redis client: npm install --prefix .node redis@5")
    assert_example_prints_lists(
        site,
        [require_program("node"), "--input-type=module"],
        *extract_code_blocks("reading.md", "js"),
        cwd=node_directory,
    )


def test_reader_acl_allows_lists_but_not_histories(site):
    (acl_command,) = extract_code_blocks("reading.md", "")
    site.redis.execute_command(*acl_command.replace("warmstart:", f"{site.prefix}:").split())
    reader = redis.Redis.from_url(site.settings["redis"], username="reader", password="PASSWORD")
    site.publish_ratings(
        {"user_id": "odd}:books", "item_id": "b1"}, {"op": "forget", "user_id": "}:"}
    ).wait_until_idle()
    readable = {}
    for name in site.scan_keys("*"):
        with suppress(redis.exceptions.NoPermissionError):
            readable[name] = reader.get(f"{site.prefix}:{name}")
    assert {"popular:books", "item:b1", "{user:ana}:books", "{user:odd}:books}:films"} <= readable.keys()
    assert all("items" in json.loads(value) for value in readable.values())


def test_curl_examples_return_lists(site):
    require_program("curl")
    commands = "".join(extract_code_blocks("api.md", "sh")).replace("\\\n", "").splitlines()
    responses = [json.loads(run_example(site, ["sh"], command)) for command in commands]
    assert [response["source"] for response in responses] == ["personal", "personal", "related"]
    assert all(response["items"] for response in responses)
