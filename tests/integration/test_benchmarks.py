"""The benchmark suite runs, and notices sides that disagree. No time is judged."""

import json
import sys

import pytest

from benchmarks.suite import report
from benchmarks.suite.conductor import check_agreement
from tests.support.harness import run


def test_all_four_libraries_evaluate_alike(tmp_path):
    options = ["--rounds", 2, "--json", tmp_path / "results.json", "--chart", tmp_path / "chart.png"]
    printed = run(sys.executable, "-m", "benchmarks.suite", "evaluation", *options, timeout=400).stdout
    result = json.loads((tmp_path / "results.json").read_text())["works"]["evaluation"]
    assert list(result["sides"]) == ["Accelerate", "Paceline", "Fabric", "PyTorch"]
    assert all(row in printed for row in report.rows(result))
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("theirs", [[0.5, 0.71], [0.5], [0.5, float("nan")]])
def test_a_side_that_computes_something_else_stops_the_run(theirs):
    check_agreement("step", 3, {"a": [0.5, 0.7], "b": [0.5, 0.7000001]})
    with pytest.raises(SystemExit, match="different things in turn 3 of step"):
        check_agreement("step", 3, {"a": [0.5, 0.7], "b": [0.5, 0.7], "c": theirs})


def test_a_missed_goal_is_reported_as_missed():
    side = {"seconds": [0.0009, 0.001234, 0.002], "speed": [1.4, 1.5, 1.8], "peak_bytes": 2e9}
    rows = report.rows({"title": "Step", "goal": 1.6, "sides": {"Accelerate": side, "Paceline": side}})
    assert (
        list(rows)[1] == "|  | Paceline | 1.23 ms | 0.90 to 2.00 | 1.50 | 1.40 to 1.80 | 2,000 MB | 1.6, **missed** |"
    )
