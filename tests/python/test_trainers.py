"""The GRPO example."""

import re
import subprocess
import sys

from tests.harness.daemon import BIN, ROOT


def test_the_example_learns_with_a_ratio_of_one_and_shows_the_gap_without_align(tmp_path):
    script = ROOT / "clients/python/examples/grpo.py"
    command = [sys.executable, script, "--lockstepd", BIN / "lockstepd", "--steps=25"]
    text = subprocess.check_output(command, cwd=tmp_path, text=True)
    summaries = re.findall(r"reward (\S+) -> (\S+), largest \|ratio - 1\| (\S+)", text)
    (first, last, aligned), (_, _, stock) = (map(float, each) for each in summaries)
    assert last > first + 0.02
    assert aligned == 0 < stock
    assert (tmp_path / "grpo.png").exists()


def test_with_lora_the_ratio_is_one_where_pefts_own_is_not(tmp_path):
    script = ROOT / "clients/python/examples/grpo.py"
    command = [sys.executable, script, "--lockstepd", BIN / "lockstepd", "--lora", "--steps=3"]
    text = subprocess.check_output(command, cwd=tmp_path, text=True)
    aligned, stock = map(float, re.findall(r"-> \S+, largest \|ratio - 1\| (\S+)", text))
    assert aligned == 0 < stock
