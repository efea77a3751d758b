"""`paceline report`, on records that are written as a run writes them."""

import json
import math
import re
from html.parser import HTMLParser

import pytest

from paceline._internal.cli.main import main
from paceline._internal.cli.report.run import Run
from paceline._internal.core.run_record import RECORD_FILE, append_entry
from paceline._internal.loop.metrics.devices import peak_flops
from paceline._internal.loop.metrics.summary import RankFigures, Times, diagnose, summarise

MARKUP = '</title></pre><script>alert("x")</script><img src=x onerror=alert(1)> &amp; \ud800'


class Page(HTMLParser):
    def __init__(self, folder, *options):
        super().__init__()
        self.tags, self.texts = [], []
        with pytest.raises(SystemExit) as ending:
            main(["report", str(folder), *options])
        assert ending.value.code is None
        self.source = (folder / "report.html").read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def after(self, text, count=1):
        return self.texts[self.texts.index(text) + 1 :][:count]

    def paths(self, kind):
        return [attributes["d"] for tag, attributes in self.tags if tag == "path" and attributes["class"] == kind]


def record(folder, start, end, processes=2, loss=lambda step: 1 / step, every=10):
    file = folder / RECORD_FILE
    append_entry(file, "start", start, processes=processes, device="CPU")
    for step in range(start + every, end + 1, every):
        times = {"data_ms": [1] * (processes - 1) + [60], "compute_ms": [20] * processes}
        append_entry(file, "report", step, loss=loss(step), step_seconds=0.1, samples_per_second=80.0, **times)
    return file


def test_a_run_that_was_killed_and_went_on_with_more_processes(tmp_path):
    file = record(tmp_path, 0, 50)
    append_entry(file, "save", 30, place="run/checkpoint_0")
    file.write_bytes(file.read_bytes() + b'{"kind":"report","st')
    record(tmp_path, 30, 80, processes=3, loss=lambda step: 100 / step)
    run = Run(file)
    assert run.column("step").tolist() == list(range(10, 90, 10)) and run.unread == 1
    assert run.column("loss")[2:4].tolist() == [1 / 30, 100 / 40]
    page = Page(tmp_path)
    assert page.after("Steps") == ["80"] and page.after("Last loss") == ["1.25"]
    assert page.after("Rank 2", 3) == ["60 ms", "20 ms", "20 ms"]
    assert "3 processes on CPU. Steps 31 to 50 are run again." in page.texts
    assert "Rank 2, to step 80: 59 ms late (data)" in page.texts and "1 damaged line left out" in page.source
    assert page.paths("save") and page.paths("restart") and page.paths("earlier")


def test_text_stays_text_and_nothing_is_loaded(tmp_path):
    folder = tmp_path / "<b>&run"
    file = record(folder, 0, 20)
    append_entry(file, "start", 20, processes=1, device=MARKUP)
    append_entry(file, "save", 20, place=MARKUP)
    for kind in ("stall", "warning"):
        append_entry(file, kind, 20, text=MARKUP)
    page = Page(folder)
    assert page.texts.count(MARKUP.replace("\ud800", "?")) == 3 and "<b>&run" in page.texts
    assert {"script", "img", "link", "a"}.isdisjoint(tag for tag, _ in page.tags)
    assert not re.search(r"https?:|url\(|@import", page.source)


@pytest.mark.parametrize(
    "loss",
    [
        lambda step: math.nan,
        lambda step: math.inf if step > 20 else 1.0,
        lambda step: 0.0,
        lambda step: -3.0,
        lambda step: 10.0 ** (step - 20),
        lambda step: 1 + step * 1e-16,
    ],
)
@pytest.mark.parametrize("steps", [10, 50])
@pytest.mark.filterwarnings("error")
def test_any_loss_can_be_drawn(tmp_path, loss, steps):
    record(tmp_path, 0, steps, loss=loss)
    page = Page(tmp_path)
    assert not re.search(r"\b(nan|inf)\b", page.source)
    assert page.after("Last loss") == [f"{loss(steps):.4g}" if math.isfinite(loss(steps)) else "not finite"]


def test_a_run_without_a_report_still_shows_its_stall(tmp_path):
    append_entry(record(tmp_path, 0, 0), "stall", 3, text="rank 1 has waited")
    assert "rank 1 has waited" in Page(tmp_path).texts


def test_the_page_stays_small_for_a_million_steps_and_for_1024_ranks(tmp_path):
    with open(tmp_path / RECORD_FILE, "w") as file:
        for step in range(200, 1_000_001, 200):
            compute = [10 + 40 * (rank == 777) for rank in range(1024)] * (step > 980_000)
            entry = {"kind": "report", "step": step, "time": 1e9, "loss": 2 + math.sin(step), "step_seconds": 0.1}
            print(json.dumps(entry | {"data_ms": [0] * len(compute), "compute_ms": compute}), file=file)
            print(json.dumps({"kind": "save", "step": step, "time": 1e9, "place": "run"}), file=file)
    page = Page(tmp_path)
    assert len(page.source) < 200_000
    assert next(text for text in page.texts if text.startswith("Rank ")) == "Rank 777"


def test_a_record_that_an_editor_has_saved_reads_alike(tmp_path):
    file = record(tmp_path, 0, 30)
    expected = Page(tmp_path).source
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert Page(tmp_path).source == expected


def test_lines_of_another_form_are_left_out(tmp_path):
    file = record(tmp_path, 0, 20)
    report = '{"kind":"report","step":30,"time":1,%s}'
    lines = ["[]", "3", "null", "\0\0", '{"kind":"save","step":1e999,"time":1}', '{"kind":"start","step":0,"time":1}']
    lines += [report % each for each in ('"loss":[]', '"data_ms":[1]', '"data_ms":"a","compute_ms":"b"')]
    file.write_text(file.read_text() + "\n".join(lines))
    assert (Run(file).unread, Run(file).column("step").tolist()) == (len(lines), [10, 20])


def test_mistakes_are_explained(tmp_path, capsys):
    def error(*arguments):
        with pytest.raises(SystemExit, match="2"):
            main(["report", *map(str, arguments)])
        return capsys.readouterr().err

    assert "does not exist" in error(tmp_path / "run") and "is a URL" in error("s3://bucket/run")
    assert "--report_every" in error(tmp_path)
    file = record(tmp_path / "run", 0, 10)
    assert f"Try {file.parent}" in error(tmp_path)
    assert "is the run's record" in error(file, "--output", file) and Run(file).kept
    assert "Cannot write" in error(file, "--output", file / "page.html")
    file.write_text(file.read_text(), encoding="utf-16")
    assert "UTF-8" in error(file)


@pytest.mark.parametrize(
    ("name", "kind", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "half", 989.5),
        ("NVIDIA H100 PCIe", "fp8", 1513),
        ("NVIDIA A100-SXM4-80GB", "tf32", 156),
        ("Tesla T4", "tf32", 8.1),
        ("NVIDIA A100-SXM4-80GB", "fp8", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "half", None),
        ("NVIDIA A10G", "half", None),
        ("NVIDIA L40", "half", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "half", None),
        ("CPU", "fp32", None),
    ],
)
def test_a_device_is_not_taken_for_one_with_a_similar_name(name, kind, teraflops):
    assert peak_flops(name, kind) == (teraflops and teraflops * 1e12)


def ranks(*times):
    return [RankFigures(rank, Times(*each), Times(*each), samples=1) for rank, each in enumerate(times)]


def test_a_wait_through_another_ranks_save_is_not_slowness():
    for waited in ((0, 1, 6), (0, 6, 1), (5, 1, 1)):
        figures, times = summarise(ranks((0, 1, 1), waited), False)
        assert (figures["step_seconds"], figures["data_wait_fraction"], times[1]) == (2, 0, (0, 1, 1))
        assert not diagnose(ranks((0, 1, 1), waited))


def test_ranks_that_wait_inside_their_forward_pass_are_not_blamed():
    slow_data = ranks((0, 1, 4.1), (3, 1.1, 1), (0, 1.1, 4))
    figures, times = summarise(slow_data, True)
    assert figures["slowest_rank"] == 1 and times[2].compute == pytest.approx(1)
    assert list(diagnose(slow_data)) == ["data"]
    assert summarise(ranks((0, 1, 4.1), (0, 1.1, 4)), True)[0]["slowest_rank"] is None


def test_a_rank_that_may_have_had_long_batches_by_chance_is_not_blamed():
    uneven = ranks((0, 2, 1), (0, 1, 2))
    assert diagnose(uneven)["compute"].startswith("Rank 1 keeps the others waiting")
    assert not diagnose([each._replace(uncertainty=0.4) for each in uneven])


def test_a_toy_models_loader_gets_no_warning():
    assert not diagnose(ranks((0.001, 0.0001, 0.0001)))
    assert diagnose(ranks(*[(1, 1, 1)] * 1024))["data"].startswith("Ranks 0-1023 wait for data for 33% of each step")
