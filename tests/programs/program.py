"""A training program as a choice of parts, and how Hypothesis draws one."""

import dataclasses
from dataclasses import dataclass, field

from hypothesis import strategies as st

from tests.programs import parts


def evenly(values):
    """`sampled_from` favours the first values so much that the last are hardly drawn."""
    return st.binary(min_size=1, max_size=1).map(lambda drawn: values[drawn[0] * len(values) // 256])


def choice(*values):
    """A failure shrinks to the first value. One that is given twice is drawn twice as often."""
    return field(default=values[0], metadata={"strategy": evenly(values)})


def actions(table):
    """Up to three pairs of a part and the time at which it runs."""
    pairs = st.tuples(evenly(list(table)), evenly(parts.TIMES))
    return field(default=(), metadata={"strategy": st.lists(pairs, max_size=3).map(tuple)})


@dataclass
class Program:
    processes: int = choice(1, 1, 2)
    # How many batches `global_batch_size` holds, or None to leave it out.
    global_batches: int | None = choice(None, None, None, None, 1, 2, 3, 4)
    shard_optimizer: bool = choice(False, False, True)
    seeds_differ: bool = choice(False, False, True)
    two_models: bool = choice(False, False, False, True)
    finds_unused: bool = choice(False, False, False, True)

    optimizer: str = choice(*parts.OPTIMIZERS, "AdamW", "AdamW", "Adam", "SGD with momentum")
    groups: str = choice(*parts.GROUPS, "one", "biases apart")
    second_optimizer: str | None = choice(None, None, None, None, "SGD", "AdamW", "SGD with momentum", "Adagrad")
    second_steps_when: str = choice("True", "True", "step % 2 == 1")
    closure: bool = choice(False, False, False, True)
    scheduler: str | None = choice(*parts.SCHEDULERS, None, None, None)
    scheduling: str = choice("prepared", "prepared by step", "unprepared", "by epoch", "prepared by epoch")

    before_step: tuple = actions(parts.BEFORE_STEP)
    in_hook: bool = choice(False, False, False, True)
    after_step: tuple = actions(parts.AFTER_STEP)
    between_epochs: str | None = choice(*parts.BETWEEN_EPOCHS, *[None] * 4)
    zero_grad: str = choice(*parts.ZERO_GRAD, *["after step"] * 5)
    # The layer that `weight` belongs to, and that may be frozen.
    layer: int = choice(0, 1, 2)
    frozen_when: str | None = choice(*[None] * 8, "step < 2", "step >= 2", "step % 3 == 1", "True")

    accumulation: int = choice(1, 1, 2, 3)
    accumulates_by: str = choice("accumulate", "accumulate", "accumulate", "count", "count and no_sync")
    weighted: bool = choice(False, False, True)
    two_losses: bool = choice(False, False, False, False, True)
    input_noise: bool = choice(False, False, False, True)

    loop: str = choice(*parts.LOOPS, *["plain"] * 8, *["zip"] * 3)
    epochs: int = choice(1, 2, 2, 3)
    batch_size: int = choice(3, 4, 2)
    samples: int = choice(12, 13, 16, 10, 18)
    other_samples: int = choice(12, 9, 8, 16)
    order: str = choice("in order", "shuffled", "shuffled", "shuffled", "own generator", "stream")
    drop_last: bool = choice(False, False, False, True)
    peek: str | None = choice(*[None] * 8, "before resume", "after resume", "each epoch", "in a step")
    evaluation: str | None = choice(None, None, None, "after each epoch", "after each epoch", "every third step")
    evaluated: str = choice("prepared", "prepared", "unprepared", "training loader")

    stop: str | None = choice(*[None] * 6, "save_state", "signal", "crash", "after an epoch")
    stop_batch: int = choice(*range(1, 11))
    stops_mid_step: bool = choice(False, False, False, True)
    resumes_on_others: bool = choice(False, False, True)

    @property
    def accumulates(self):
        return self.accumulation > 1 or (self.global_batches or 1) > 1

    @property
    def has_two_loaders(self):
        return self.zips or "B" in "".join(parts.LOOPS[self.loop])

    @property
    def zips(self):
        return self.loop.startswith("zip")

    @property
    def has_epochs(self):
        return self.loop not in parts.WITHOUT_EPOCHS

    @property
    def is_same_on_any_ranks(self):
        return bool(self.global_batches) and self.loop not in parts.COUNT_OWN_BATCHES

    @property
    def resumes_on(self):
        return 3 - self.processes if self.resumes_on_others else self.processes

    @property
    def needs_epoch_end_repeated(self):
        """After a save on an epoch's last batch, this code runs only if the script has registered an object."""
        is_unseen = self.between_epochs or (self.evaluation == "after each epoch" and self.evaluated == "unprepared")
        return bool(is_unseen) and self.stop not in (None, "after an epoch")

    def does(self, names):
        return any(name in names for name, _ in (*self.before_step, *self.after_step, (self.between_epochs, None)))


def programs(**fixed):
    """`fixed` gives some fields a value of their own."""
    drawn = {each.name: each.metadata["strategy"] for each in dataclasses.fields(Program) if each.name not in fixed}
    return st.fixed_dictionaries(drawn).map(lambda values: made_right(Program(**values, **fixed)))


def made_right(program):
    """Take out what is wrong without Paceline too, and what its manual says to leave out."""
    p = dataclasses.replace(program)
    if p.global_batches:
        p.accumulation, p.accumulates_by = 1, "accumulate"
    if p.accumulation == 1:
        p.accumulates_by = "accumulate"
    if p.accumulates_by != "accumulate":
        p.weighted = False  # Each backward call would be a step of its own.
        p.zero_grad = "after step" if p.zero_grad == "before backward" else p.zero_grad
    if p.accumulation > 1 or p.global_batches:
        p.closure = False
    if p.optimizer == "LBFGS":
        if p.closure:
            p.groups, p.shard_optimizer, p.before_step, p.after_step = "one", False, (), ()
        else:
            p.optimizer = "AdamW"
    if p.closure:
        p.zero_grad, p.in_hook = "before backward", False
    if p.second_optimizer is None or p.closure or p.zero_grad.startswith("by the model"):
        p.second_steps_when = "True"
    if p.zero_grad == "before backward":
        p.second_steps_when = "True"
    if "Adagrad" in (p.optimizer, p.second_optimizer):  # It makes its state once, when it is built.
        p.after_step = _without(p.after_step, parts.RESET_STATE)
        p.groups = "one" if p.groups == "one added later" else p.groups
    if p.optimizer == "RMSprop":
        p.after_step = _without(p.after_step, {"moments halved"})
    if p.groups == "one added later":  # A scheduler has a rate for each group that it was built with.
        p.scheduler = None
    if not p.has_epochs:
        p.epochs, p.between_epochs = 1, None
        p.scheduling = p.scheduling.replace("prepared by epoch", "prepared").replace("by epoch", "unprepared")
        p.evaluation = p.evaluation and "every third step"
        p.stop = "save_state" if p.stop == "after an epoch" else p.stop
        p.scheduler = None if p.scheduler == "plateau" else p.scheduler
    if p.scheduler == "plateau":
        p.evaluation = "after each epoch"
        p.scheduling = "prepared by epoch" if p.scheduling.startswith("prepared") else "by epoch"
    if p.does(parts.NOISE) or p.frozen_when in ("step < 2", "True"):
        p.seeds_differ = False
    if p.global_batches and p.zips:  # One weight cannot be right for a short batch and a full one.
        p.drop_last = True
    _make_stop_right(p)
    return p


def _make_stop_right(p):
    """A checkpoint holds no gradients, and none of the script's own variables."""
    if p.zero_grad == "halved instead" or p.second_steps_when != "True" or p.does({"gradient for the next step"}):
        p.stop = None
    has_weights_without_gradients = p.frozen_when or p.does({"gradient dropped", *parts.KEEP_GRADIENTS})
    if p.stop and p.zero_grad == "in place" and has_weights_without_gradients:
        p.zero_grad = "after step"
    if p.stop and p.groups in ("one left out", "one added later"):  # Nothing resets that weight's gradient.
        p.before_step = _without(p.before_step, {"clipped norm", "clipped by torch", *parts.KEEP_GRADIENTS})
    if p.stop and p.loop == "twice":  # Only the script can know which of its two loops it was in.
        p.stop = "after an epoch"
    draws = p.order in ("shuffled", "own generator") or p.input_noise or p.does(parts.NOISE)
    if p.stop and draws and not p.global_batches and p.peek in ("after resume", "each epoch"):
        p.peek = "before resume"  # A peek draws random numbers, and the resumed run would have one peek more.
    p.stops_mid_step &= p.stop == "save_state" and p.accumulates and p.loop != "slice"
    p.resumes_on_others &= bool(p.stop) and p.is_same_on_any_ranks


def _without(chosen, names):
    return tuple(each for each in chosen if each[0] not in names)
