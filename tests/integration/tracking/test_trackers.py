"""JSON Lines, TensorBoard, Weights & Biases and MLflow, for real and offline."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from paceline import Accelerator, SettingError
from paceline.tracking import GeneralTracker, JSONLinesTracker, MLflowTracker, WandBTracker, register_tracker_class
from tests.support.harness import Cases, paceline_warnings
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

cases = Cases(__file__, env={"MLFLOW_ALLOW_FILE_STORE": "true", "WANDB_SILENT": "true"})


@cases.on(2)
def test_json_lines(folder):
    log_in_two_lives(folder, "jsonl")
    file = folder / "project" / "metrics.jsonl"
    if not Accelerator().is_main_process:
        return
    records = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(each["step"], each["values"]["loss"]) for each in records if "values" in each] == LOSSES
    assert records[0]["config"] == {"rate": 0.25, "life": 0, "layers": [1, 2], "folder": str(folder), "none": None}
    file.write_text('{"torn": ')
    JSONLinesTracker("project", folder).log({"list": torch.tensor([1.0, torch.nan]), "text": "é"})
    assert json.loads(file.read_text().splitlines()[1])["values"] == {"list": [1.0, "nan"], "text": "é"}


@cases.on(2)
def test_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log_in_two_lives(folder, "tensorboard")
    if Accelerator().is_main_process:
        events = EventAccumulator(str(folder / "project")).Reload()
        assert [(each.step, each.value) for each in events.Scalars("loss")] == LOSSES
        assert events.Scalars("more/half")[-1].value == 1
        assert "rate: 0.25" in (folder / "project" / "hparams.yml").read_text()


def wandb_records(file):
    """The file is a LevelDB log after a 7-byte header. These runs fit its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position = file.read_bytes(), 7
    while position < len(data):
        end = position + 7 + int.from_bytes(data[position + 4 : position + 6], "little")
        yield Record.FromString(data[position + 7 : end])
        position = end


@cases.on(2)
def test_weights_and_biases(folder):
    first, second = log_in_two_lives(
        folder, "wandb", dir=str(folder), settings={"console": "off", "x_disable_meta": True}
    )
    if Accelerator().is_main_process:
        records = [
            record for file in folder.glob(f"wandb/offline-*/run-{first}.wandb*") for record in wandb_records(file)
        ]
        rows = [{each.key or each.nested_key[0]: each.value_json for each in r.history.item} for r in records]
        assert first == second
        assert sorted((int(row["_step"]), float(row["loss"])) for row in rows if row) == LOSSES
        assert any(each.key == "rate" for record in records for each in record.config.update)


@cases.on(2)
def test_mlflow(folder):
    os.environ["MLFLOW_TRACKING_URI"] = (folder / "mlruns").as_uri()
    first, second = log_in_two_lives(folder, "mlflow")
    if Accelerator().is_main_process:
        from mlflow import MlflowClient

        assert first == second and MlflowClient().get_run(first).data.params["rate"] == "0.25"
        assert [(each.step, each.value) for each in MlflowClient().get_metric_history(first, "loss")] == LOSSES


@cases.on(2)
def test_tensorboard_images(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tracker, forms = open_tracker(folder, "tensorboard"), forms_of_the_image()
    if not Accelerator().is_main_process:
        return
    pair, grey, dark = np.stack([PIXELS, PIXELS]), PIXELS[..., 0], PIXELS.copy()
    dark[5:] = 0
    tracker.log_images(forms | {"list": list(forms.values()), "batch": torch.stack([forms["tensor"]] * 2)}, step=3)
    tracker.log_images({"grey": grey, "uneven": [PIXELS, PIXELS[:5]], "signed": torch.tensor([[-1, 1]]).bfloat16()}, 3)
    tracker.log_images({"named": pair}, step=3, dataformats="NHWC")
    expected = dict.fromkeys(forms, PIXELS) | dict.fromkeys(["batch", "named"], np.hstack(pair))
    expected |= {"list": np.hstack([PIXELS] * 4), "grey": np.dstack([grey] * 3), "uneven": np.hstack([PIXELS, dark])}
    events = EventAccumulator(str(folder / "media")).Reload()
    for name, pixels in (expected | {"signed": [[[0] * 3, [255] * 3]]}).items():
        (event,) = events.Images(name)
        assert event.step == 3 and np.array_equal(Image.open(io.BytesIO(event.encoded_image_string)), pixels), name
    with pytest.raises(SettingError, match=r"channels.*\(5, 6, 7\)"):
        tracker.log_images({"wrong": [torch.ones(5, 6, 7)]})
    tracker.finish()


@cases.on(2)
def test_weights_and_biases_images_and_tables(folder):
    os.environ["WANDB_DATA_DIR"] = os.environ["WANDB_CACHE_DIR"] = str(folder)
    tracker = open_tracker(folder, "wandb", dir=str(folder), settings={"console": "off", "x_disable_meta": True})
    if not Accelerator().is_main_process:
        return
    tracker.log_images({"list": list(forms_of_the_image().values()), "alone": PIXELS}, step=3)
    log_tables(tracker)
    tracker.finish()
    (run,) = folder.glob("wandb/offline-*")
    rows = [
        {"/".join(each.nested_key) or each.key: json.loads(each.value_json) for each in record.history.item}
        for record in wandb_records(next(run.glob("*.wandb")))
    ]
    images, tables = filter(None, rows)
    assert (images["_step"], images["list/count"], images["alone/count"], tables["_step"]) == (3, 4, 1, 4)
    assert all(is_the_image(run / "files" / name) for name in images["list/filenames"] + images["alone/filenames"])
    assert [json.loads((run / "files" / tables[f"{name}/path"]).read_text()) for name in ("rows", "frame")] == [
        TABLE
    ] * 2


@cases.on(2)
def test_mlflow_figures_and_artifacts(folder):
    os.environ["MLFLOW_TRACKING_URI"] = (folder / "mlruns").as_uri()
    if not Accelerator().is_main_process:
        return
    import mlflow
    from matplotlib.figure import Figure

    tracker = MLflowTracker("media", folder / "artifacts")
    (folder / "notes").mkdir()
    (folder / "notes" / "a.txt").write_text("é")
    tracker.log_figure(Figure((2, 1)), "plots/loose.png", dpi=10)
    tracker.log_figure(Figure((2, 1)), "plots/dict.png", save_kwargs={"dpi": 20})
    tracker.log_artifact(str(folder / "notes" / "a.txt"))
    tracker.log_artifacts(str(folder / "notes"), "all")
    tracker.finish()
    stored = Path(mlflow.artifacts.download_artifacts(run_id=tracker.run_id, dst_path=str(folder / "back")))
    assert [Image.open(stored / "plots" / name).size for name in ("loose.png", "dict.png")] == [(20, 10), (40, 20)]
    assert (stored / "a.txt").read_text() == (stored / "all" / "a.txt").read_text() == "é"


class Notebook(GeneralTracker):
    name = "notebook"
    requires_logging_directory = False

    def __init__(self, project, fails=False):
        self.tracker, self.fails = [project], fails

    def log(self, values, step=None, **kwargs):
        if self.fails:
            raise ConnectionError("the service is down")
        self.tracker.append((values, step, kwargs))


@cases.on(2)
def test_a_tracker_of_your_own_and_one_that_fails():
    register_tracker_class(Notebook)
    failing = type("Failing", (Notebook,), {"name": "failing", "main_process_only": False})("x", fails=True)
    accelerator = Accelerator(log_with=[failing, "notebook"])
    accelerator.init_trackers("project")
    with paceline_warnings() as warnings:
        for step in (1, 2):
            accelerator.log({"loss": torch.ones(1)}, step, {"notebook": {"commit": False}})
    assert len(warnings) == 1 and "the service is down" in warnings[0]
    if accelerator.is_main_process:
        expected = ["project", *(({"loss": 1.0}, step, {"commit": False}) for step in (1, 2))]
        assert accelerator.get_tracker("notebook", unwrap=True) == expected
    else:
        assert type(accelerator.get_tracker("notebook")) is GeneralTracker


@cases.on(1)
def test_trackers_that_cannot_work_say_why():
    with pytest.raises(SettingError, match="Did you mean wandb"):
        Accelerator(log_with="wanbd")
    with pytest.raises(SettingError, match="project_dir"):
        Accelerator(log_with="tensorboard")
    register_tracker_class(type("Absent", (WandBTracker,), dict.fromkeys(("name", "module", "package"), "absent")))
    with paceline_warnings() as warnings:
        Accelerator(log_with="absent").log({"loss": 1})
        Accelerator(log_with="wandb").log({"loss": 1})
    assert len(warnings) == 2 and "pip install absent" in warnings[0] and "init_trackers" in warnings[1]
