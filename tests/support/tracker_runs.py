"""A run that is interrupted and resumed, and one with images, for any tracker."""

import numpy as np
import torch
from PIL import Image

from paceline import Accelerator, ProjectConfiguration
from tests.support.harness import paceline_warnings
from tests.support.toys import scalar

LOSSES = [(1, 0.5), (2, 1.0), (3, 1.5), (4, 2.0)]
PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
TABLE = {"columns": ["word", "score"], "data": [["a", 0.5], ["b", 1.5]]}


def forms_of_the_image():
    tensor = (torch.tensor(PIXELS).permute(2, 0, 1) / 255).requires_grad_()
    return {"array": PIXELS, "floats": PIXELS / 255, "pil": Image.fromarray(PIXELS), "tensor": tensor}


def open_tracker(folder, name, **init_kwargs):
    accelerator = Accelerator(log_with=name, project_dir=folder)
    accelerator.init_trackers("media", init_kwargs={name: init_kwargs})
    return accelerator.get_tracker(name)


def log_tables(tracker):
    import pandas

    tracker.log_table("rows", TABLE["columns"], [["a", torch.tensor(0.5)], ["b", 1.5]], step=4)
    tracker.log_table("frame", dataframe=pandas.DataFrame(**TABLE), step=4)


def is_the_image(file):
    return np.array_equal(Image.open(file), PIXELS)


def log_in_two_lives(folder, name, **init_kwargs):
    """Returns the run's identity in each life. `init_trackers` comes before `resume` in the second."""
    identities = []
    with paceline_warnings() as warnings:
        for life in range(2):
            project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
            accelerator, model = Accelerator(log_with=name, project_config=project), scalar()
            model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
            start = None if life else accelerator.resume()
            config = {"rate": 0.25, "life": life, "layers": [1, 2], "folder": folder, "none": None}
            accelerator.init_trackers("project", config, {name: init_kwargs})
            start = start or accelerator.resume()
            for step in range(start.step + 1, start.step + 3):
                accelerator.backward(model(torch.ones(1)).sum())
                optimizer.step()
                loss = torch.tensor(step / 2 + accelerator.process_index, requires_grad=True)
                accelerator.log({"loss": loss, "more": {"half": loss.bfloat16() / 2}}, step=step)
            identities.append(accelerator.get_tracker(name).run_id)
            accelerator.save_state()
            accelerator.end_training()
    assert not warnings
    return identities
