"""The benchmark suite runs, and notices sides that fail or disagree. No time is judged."""

import contextlib
import json
import os
import sys
from types import SimpleNamespace

import peft  # noqa: F401 - loaded once, before the harness starts the cases
import pytest

from benchmarks.suite import catalogue, report
from benchmarks.suite.comparison import compare, disagreements
from benchmarks.suite.hardware import Hardware
from benchmarks.suite.sides import Job, Turn
from benchmarks.suite.worker import work
from tests.support.harness import ROOT, Cases, run

pytestmark = pytest.mark.slow

cases = Cases(__file__)
# The others run the same functions, with a flag of the launcher.
SHRUNK = {name: each for name, each in catalogue.for_gpus(True, False).items() if not name.endswith("_optimize")}


def suite(*arguments, **options):
    return run(sys.executable, "-m", "benchmarks.suite", "--cpu", "--rounds", 2, *arguments, timeout=400, **options)


def two_turns(benchmark, library):
    """Runs a side in this process, which spares it the seconds that transformers takes to import."""
    sent = []
    connection = SimpleNamespace(send=sent.append, recv=iter([0, 1, None]).__next__)
    work(connection, benchmark.function, library, benchmark.options)
    return [Turn(*each) for each in sent if isinstance(each, tuple)]


@cases.recorded
def shrunk_turns(folder):
    from accelerate.state import AcceleratorState

    os.chdir(folder)
    turns = {}
    for library in ["paceline"] if AcceleratorState.__module__.startswith("paceline") else ["accelerate", "torch"]:
        for name, benchmark in SHRUNK.items():
            turns[name, library] = two_turns(benchmark, library)
            AcceleratorState._reset_state(True)
    return turns


@pytest.mark.parametrize("name", SHRUNK)
def test_the_sides_of_a_shrunk_gpu_benchmark_agree(name):
    turns = cases.results(shrunk_turns, 1, library="accelerate")[0] | cases.results(shrunk_turns, 1)[0]
    sides = {label: turns[name, side.library] for label, side in SHRUNK[name].sides.items()}
    results = {label: [turn.result for turn in each] for label, each in sides.items()}
    assert len(results) == 3 and all(results["Accelerate"]) and len(results["Paceline"]) == 2
    assert not disagreements(results, min(SHRUNK[name].tolerance, 0.02))
    assert len({each[0].bytes_per_unit for each in sides.values()}) == 1


def test_all_four_libraries_evaluate_alike(tmp_path):
    printed = suite("evaluation", "--json", tmp_path / "results.json", "--chart", tmp_path / "chart.png").stdout
    result = json.loads((tmp_path / "results.json").read_text())["benchmarks"]["evaluation"]
    assert list(result["sides"]) == ["Accelerate", "Paceline", "Fabric", "PyTorch"]
    assert report.section("evaluation", result) in printed
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_shrunk_gpu_benchmarks_of_optimize_agree():
    assert suite("--small", "bert_optimize", "lora_optimize", "llama_optimize").stdout.count("Its peak memory is") == 3


def test_another_checkout_is_what_runs_and_its_failure_spares_the_other_sides(tmp_path):
    (tmp_path / "src/paceline").mkdir(parents=True)
    (tmp_path / "src/paceline/__init__.py").write_text("import a_missing_package")
    result = suite("mlp", "--against", tmp_path, check=False, cwd=ROOT)
    assert result.returncode == 1 and "| This tree |" in result.stdout and "| Other" not in result.stdout
    assert "Other checkout failed" in result.stdout and "No module named 'a_missing_package'" in result.stdout


@pytest.mark.parametrize(("gigabytes", "most_alive"), [(80, 3), (16, 1)])
def test_sides_share_a_gpu_only_if_they_fit_and_the_target_can_be_read(monkeypatch, gigabytes, most_alive):
    """The GPU and the sides' times are pretended."""
    alive, counts = [], []

    @contextlib.contextmanager
    def started(self, *arguments):
        alive.append(self)
        counts.append(len(alive))
        turn = Turn({"accelerate": 2.4, "paceline": 0.44, "torch": 0.4}[self.library], [7], 2e9, 5e9)
        yield SimpleNamespace(wait_until_ready=lambda: None, take_turn=lambda number: turn)
        alive.remove(self)

    monkeypatch.setattr(Job, "started", started)
    benchmark = catalogue.for_gpus(small=False, compiled=False)["blocks_token"]
    text = report.section("blocks_token", compare(benchmark, 2, Hardware("GPU", 1, gigabytes * 10**9), None))
    assert max(counts) == most_alive and ("one after another" in text) == (most_alive == 1)
    assert "| Paceline | 110 ms | 110 to 110 | 5.45 | 5.45 to 5.45 | 2,000 MB |" in text
    assert "Bare copy 50 GB/s" in text and "over that of Bare copy: 1.100. The target is at most 1.2." in text


@pytest.mark.parametrize("theirs", [[0.5, 0.71], [0.5], [0.5, float("nan")]])
def test_a_side_that_computes_something_else_is_named(theirs):
    results = {"a": [[1], [0.5, 0.7]], "b": [[1], [0.5, 0.7000001]], "copy": [None, None], "c": [[1], theirs]}
    assert disagreements(results, 2e-3) == [f"c computed {theirs} in turn 1, and a computed [0.5, 0.7]."]
