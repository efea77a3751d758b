"""A callback that records its events."""

from paceline.callbacks import Callback


class Log(Callback):
    def __init__(self):
        self.events, self.batches, self.steps = [], [], []

    def on_batch_start(self, batch):
        self.events.append("start")
        self.batches.append(batch)

    def on_batch_end(self, batch):
        self.events.append("end")
        assert any(batch is each for each in self.batches)

    def on_before_backward(self, loss):
        self.events.append("backward")

    def on_before_optimizer_step(self, optimizer):
        self.events.append("update")

    def on_step_end(self, step):
        self.events.append(step.number)
        self.steps.append(step)

    def on_teardown(self):
        self.events.append("teardown")


def logged(accelerator):
    accelerator.add_callback(log := Log())
    return log
