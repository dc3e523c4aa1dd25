"""`warmstart demo`, run as a subprocess."""

import os
import re
import shlex
import signal
import subprocess

import psutil

from tests.support.stack import WARMSTART_COMMAND, wait_until
from warmstart.demo.servers import HOST, ChildProcess, find_free_port


def extract_section(output, start, end):
    return output[output.index(start) : output.index(end)]


def test_demo_prints_tour_keeps_running_and_cleans_up_on_sigint(tmp_path):
    (temporary_directory := tmp_path / "scratch").mkdir()
    unused_address = f"{HOST}:{find_free_port()}"  # stands for the user's servers, which the demo must not contact
    (tmp_path / "warmstart.toml").write_text(f'redis = "redis://{unused_address}"\nscale = [0, 1]\n')
    environment = os.environ | {
        "TMPDIR": str(temporary_directory),
        "WARMSTART_KAFKA": unused_address,
        "WARMSTART_PREFIX": "live",
    }
    with ChildProcess(
        [*WARMSTART_COMMAND, "demo", "--keep-running"], tmp_path / "log", cwd=tmp_path, env=environment
    ) as demo:
        demo.wait_until(lambda: "--ratings FILE" in demo.read_log(), "the demo", 600)
        output = demo.read_log()
        assert "generated sample" in output
        first_list = extract_section(output, "lectures for ana: GET", "2. Ratings")
        assert len(re.findall(r"^ l\d+ .* astronomy", first_list, re.MULTILINE)) >= 4
        assert "←" in extract_section(output, "2. Ratings", "3. New items")
        popular = extract_section(output, "4. An item takes off", "who did nothing")
        assert any("-part-2" in line and "←" in line for line in popular.splitlines())
        topics = re.findall(
            r"^ l\d+-part-2 .*  (\w+),", extract_section(output, "new lectures for ana", "new beside"), re.MULTILINE
        )
        assert set(topics[:2]) == {"astronomy", "music"}  # the topics that ana likes
        assert re.search(r"new beside.*\n.*\n.*\n l\d+-part-2 +Part 2: .* astronomy", output)
        purchases = extract_section(output, "5. A purchase", "still running")
        viewed, bought, accessory = re.findall(r"” \((b\d+)\)", purchases)
        popular_ids, complement_ids = (
            re.findall(r"^ (b\d+) ", table, re.MULTILINE) for table in purchases.split("bought together")
        )
        assert (popular_ids[0], complement_ids) == (bought, [accessory])
        assert viewed not in popular_ids

        show_command, send_command = (shlex.split(line) for line in output.splitlines()[-2:])
        (tmp_path / "FILE").write_text("user_id,item_id,rating\nbo,b1,5\n")
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        subprocess.run(send_command, check=True, **options)
        assert "Part 2" in wait_until(
            lambda: subprocess.run([*show_command[:-1], "bo"], **options).stdout, "bo's lists"
        )

        children = psutil.Process(demo.process.pid).children(recursive=True)
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(60) == 0
        assert not psutil.wait_procs(children, 10)[1]
    assert list(temporary_directory.iterdir()) == []


def test_demo_runs_on_user_items_without_ratings_or_installed_redis(tmp_path):
    rows = "".join(f'{n},"[red]Tea {n}\x1b[2J",{"green" if n % 2 else "black"}\n' for n in range(10))
    (tmp_path / "teas.csv").write_text(f"item_id,title,categories\n{rows}")
    environment = os.environ | {"PATH": str(tmp_path)}  # forces the bundled Valkey
    output = subprocess.check_output(
        [*WARMSTART_COMMAND, "demo", "--items", "teas.csv"], cwd=tmp_path, env=environment, text=True
    )
    assert "made-up visitor" in output
    assert re.search(r"Part 2: \[red\]Tea \d\\x1b\[2J", extract_section(output, "new items for visitor", "That is all"))
    assert "\x1b" not in output
