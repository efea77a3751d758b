"""Six more trackers, in their offline or local modes. `make test-trackers` installs them."""

import csv
import importlib.util
import json
import os
import socket
import zipfile

import numpy as np
import pytest
from PIL import Image

from tests.support.harness import Cases
from tests.support.tracker_runs import (
    LOSSES,
    PIXELS,
    TABLE,
    forms_of_the_image,
    is_the_image,
    log_in_two_lives,
    log_tables,
    open_tracker,
)

QUIET = {
    "AIM_UI_TELEMETRY_ENABLED": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_OFFLINE": "1",
}


def refuse(*args, **kwargs):
    raise OSError("these tests use no network")


def cut_off(folder):
    socket.getaddrinfo = socket.socket.connect = refuse
    os.environ["HOME"] = str(folder)
    os.chdir(folder)
    # ClearML forks its reporter while another of its threads starts git, and now and then that thread waits for good.
    (folder / "clearml.conf").write_text("sdk.development.report_use_subprocess: false")


def aim(folder):
    cut_off(folder)
    first, second = log_in_two_lives(folder, "aim", system_tracking_interval=None)
    from aim import Run
    from aim.storage.context import Context

    run = Run(first, repo=str(folder))
    assert first == second and run["hparams"]["rate"] == 0.25
    steps, (values, *_) = run.get_metric("loss", Context({})).data.items_list()
    return sorted(zip(steps, values, strict=True))


def clearml(folder):
    cut_off(folder)
    log_in_two_lives(folder, "clearml", auto_resource_monitoring=False, auto_connect_frameworks=False)
    lines = [line for file in folder.rglob("metrics.jsonl") for line in file.read_text().splitlines()]
    events = [event for line in lines for event in json.loads(line)]
    return sorted((event["iter"], event["value"]) for event in events if event.get("metric") == "loss")


def comet_ml(folder):
    cut_off(folder)
    first, second = log_in_two_lives(folder, "comet_ml", online=False)
    archives = [zipfile.ZipFile(file) for file in folder.rglob("*.zip")]
    messages = [json.loads(line) for archive in archives for line in archive.read("messages.json").splitlines()]
    metrics = [message["payload"]["metric"] for message in messages if message["type"] == "metric_msg"]
    assert first == second
    return sorted((metric["step"], metric["metricValue"]) for metric in metrics if metric["metricName"] == "loss")


def dvclive(folder):
    cut_off(folder)
    log_in_two_lives(folder, "dvclive", save_dvc_exp=False, dvcyaml=None)
    with (folder / "dvclive" / "plots" / "metrics" / "loss.tsv").open() as file:
        return [(int(row["step"]), float(row["loss"])) for row in csv.DictReader(file, delimiter="\t")]


def swanlab(folder):
    """Its offline files have no public reader, so this checks what the library hands to a callback."""
    cut_off(folder)
    from swanlab import Callback

    found = []

    class Listener(Callback):
        name = "listener"

        def on_scalar_flush(self, scalar_records, *args, **kwargs):
            found.extend((each.step, each.value.number) for each in scalar_records if each.key == "loss")

    first, second = log_in_two_lives(folder, "swanlab", mode="offline", callbacks=[Listener()])
    assert first == second
    return found


def trackio(folder):
    cut_off(folder)
    os.environ["TRACKIO_DIR"] = str(folder / "trackio")
    first, second = log_in_two_lives(folder, "trackio", auto_log_cpu=False)
    from trackio.sqlite_storage import SQLiteStorage

    assert first == second
    return [(row["step"], row["loss"]) for row in SQLiteStorage.get_logs("project", first)]


def aim_media(folder):
    cut_off(folder)
    tracker, forms = open_tracker(folder, "aim", system_tracking_interval=None), forms_of_the_image()
    tracker.log_images(forms | {"captioned": (PIXELS, "noise")}, step=3)
    tracker.finish()
    from aim import Run
    from aim.storage.context import Context

    run = Run(tracker.run_id, repo=str(folder))
    for name in [*forms, "captioned"]:
        (step,), ((image,), *_) = run.get_image_sequence(name, Context({})).data.items_list()
        assert step == 3 and np.array_equal(image.to_pil_image(), PIXELS), name
    assert image.caption == "noise"


def clearml_media(folder):
    cut_off(folder)
    tracker = open_tracker(folder, "clearml", auto_resource_monitoring=False, auto_connect_frameworks=False)
    tracker.log_images({"eval_list": list(forms_of_the_image().values()), "alone": PIXELS}, step=3)
    log_tables(tracker)
    tracker.finish()
    lines = [line for file in folder.rglob("metrics.jsonl") for line in file.read_text().splitlines()]
    events = [event for line in lines for event in json.loads(line)]
    images = {(each["metric"], each["variant"], each["iter"]) for each in events if "image" in each["type"]}
    assert images == {("alone", "train", 3), *(("list", f"eval{n}", 3) for n in ("", " 1", " 2", " 3"))}
    files = list(folder.rglob("*.jpeg"))
    assert len({file.read_bytes() for file in files}) == 1 and Image.open(files[0]).size == (8, 6)
    tables = {each["metric"]: json.loads(each["plot_str"])["data"][0] for each in events if each["type"] == "plot"}
    for name in ("rows", "frame"):
        assert tables[name]["cells"]["values"][-2:] == [list(column) for column in zip(*TABLE["data"], strict=True)]


def swanlab_media(folder):
    cut_off(folder)
    tracker = open_tracker(folder, "swanlab", mode="offline")
    tracker.log_images({"list": list(forms_of_the_image().values()), "alone": PIXELS[::-1]}, step=3)
    tracker.finish()
    assert {is_the_image(file) for file in folder.rglob("*.png")} == {True, False}
    assert all(is_the_image(file) or np.array_equal(Image.open(file), PIXELS[::-1]) for file in folder.rglob("*.png"))


# One launch each: these libraries patch the process.
VALUES, MEDIA = (aim, clearml, comet_ml, dvclive, swanlab, trackio), (aim_media, clearml_media, swanlab_media)
LAUNCHES = {each: Cases(__file__, env=QUIET, timeout=90) for each in VALUES + MEDIA}
for each, launch in LAUNCHES.items():
    launch.recorded(each)
    globals()[f"{each.__name__}_launch"] = launch


@pytest.mark.parametrize("tracker", VALUES, ids=lambda tracker: tracker.__name__)
def test_values_read_back_after_a_resume(tracker):
    if importlib.util.find_spec(tracker.__name__) is None:
        pytest.skip("make test-trackers installs it")
    assert LAUNCHES[tracker].results(tracker, 1) == [LOSSES]


@pytest.mark.parametrize("case", MEDIA, ids=lambda case: case.__name__)
def test_images_and_tables_read_back(case):
    if importlib.util.find_spec(case.__name__.removesuffix("_media")) is None:
        pytest.skip("make test-trackers installs it")
    LAUNCHES[case].results(case, 1)
