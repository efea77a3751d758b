"""Writing a program out as a Python script. This text is what runs, with Paceline and with plain PyTorch."""

import re
import textwrap

from tests.programs import parts

# A run may replace the names that this defines.
HEADER = """\
import collections, copy, contextlib, itertools, signal, sys

import torch
from torch import nn, optim, randn
from torch.utils.data import DataLoader, IterableDataset

from paceline import Accelerator, DistributedDataParallelKwargs

folder, stops = "run", "--stop" in sys.argv
torch.set_default_dtype(torch.float64)
"""
_ADD_GROUP = "first.add_param_group({'params': weights[:1]})"


def write(p):
    """The script, without its header. It leaves `weights`, `step`, `seen` and `metrics` behind."""
    code = lines(_set_up(p), "", _functions(p), "", _loops(p))
    used = [text for name, text in parts.HELPERS.items() if re.search(rf"\b{name}\(", code)]
    return lines(*used, only(used, ""), code)


def for_a_reader(p):
    """The whole script, with the commands that run it."""
    launch = "paceline launch --cpu --num_processes {} script.py"
    commands = [launch.format(p.processes) + " --stop" * bool(p.stop)]
    commands += [launch.format(p.resumes_on)] * bool(p.stop)
    return lines(
        *[f"# {each}" for each in commands], HEADER, write(p), 'print(step, seen, metrics, weights, sep="\\n")'
    )


def lines(*pieces):
    return "\n".join(each for each in pieces if isinstance(each, str))


def only(condition, text):
    return text if condition else None


def under(header, *pieces):
    """Nothing if the block would be empty."""
    body = lines(*filter(None, pieces))
    return only(body, f"{header}\n{textwrap.indent(body, '    ')}")


def when(condition, *pieces):
    return (lines(*filter(None, pieces)) or None) if condition == "True" else under(f"if {condition}:", *pieces)


def _models(p):
    return ["body", "head"] if p.two_models else ["model"]


def _optimizers(p):
    """Each one's name, and its weights."""
    return {"first": "weights[:4]", "second": "weights[4:]"} if p.second_optimizer else {"first": "weights"}


def _options(p):
    unused = "[DistributedDataParallelKwargs(find_unused_parameters=True)]"
    options = {
        "global_batch_size": p.global_batches and p.global_batches * p.batch_size,
        "gradient_accumulation_steps": only(p.accumulation > 1 and p.accumulates_by == "accumulate", p.accumulation),
        "shard_optimizer": only(p.shard_optimizer, True),
        "kwargs_handlers": only(p.finds_unused, unused),
        "scheduler_unit": only(p.scheduler and p.scheduling == "prepared by step", "'step'"),
        "step_scheduler_with_optimizer": only(p.scheduler and p.scheduling == "prepared by epoch", False),
        "project_dir": only(p.stop, "folder"),
        "checkpoint_every": {"signal": 1000, "crash": "2 if stops else 1000"}.get(p.stop),
    }
    return ", ".join(f"{name}={value}" for name, value in options.items() if value is not None)


def _loader(p, first, count):
    samples = f"range({first}, {first + count})"
    options = {
        "shuffled": ", shuffle=True",
        "own generator": f", shuffle=True, generator=torch.Generator().manual_seed({first + 1})",
    }.get(p.order, "")
    dataset = f"Stream({samples})" if p.order == "stream" else samples
    return f"DataLoader({dataset}, {p.batch_size}{options}{', drop_last=True' * p.drop_last})"


def _set_up(p):
    is_scheduler_prepared = p.scheduler and p.scheduling.startswith("prepared")
    has_notes = p.does(parts.KEEP_GRADIENTS) or p.loop == "slice" or p.needs_epoch_end_repeated
    prepared = [*_models(p), *_optimizers(p), "A", *["B"] * p.has_two_loaders]
    prepared += ["held_out"] * (bool(p.evaluation) and p.evaluated == "prepared")
    prepared += ["scheduler"] * bool(is_scheduler_prepared)
    groups = parts.GROUPS[p.groups].format(weights=_optimizers(p)["first"])
    return lines(
        f"accelerator = Accelerator({_options(p)})",
        f"torch.manual_seed({'accelerator.process_index' if p.seeds_differ else 0})",
        "table = torch.randn(60, 5, generator=torch.Generator().manual_seed(0))",
        "layers = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))",
        "body, head = layers[:4], layers[4]" if p.two_models else "model = layers",
        f"layer, weights = layers[{2 * p.layer}], list(layers.parameters())",
        only(p.frozen_when in ("step < 2", "True"), "layer.requires_grad_(False)"),
        f"first = optim.{parts.OPTIMIZERS[p.optimizer].format(groups)}",
        p.second_optimizer and f"second = optim.{parts.OPTIMIZERS[p.second_optimizer].format('weights[4:]')}",
        p.scheduler and f"scheduler = optim.lr_scheduler.{parts.SCHEDULERS[p.scheduler].format('first')}",
        f"A = {_loader(p, 0, p.samples)}",
        only(p.has_two_loaders, f"B = {_loader(p, 20, p.other_samples)}"),
        only(
            p.evaluation and p.evaluated != "training loader", f"held_out = DataLoader(range(40, 47), {p.batch_size})"
        ),
        f"{', '.join(prepared)} = accelerator.prepare({', '.join(prepared)})",
        f"weight, optimizer = layer.weight, {'second' if p.second_optimizer and p.layer == 2 else 'first'}",
        only(p.scheduler and not is_scheduler_prepared, "accelerator.register_for_checkpointing(scheduler)"),
        only(has_notes, "notes = Notes()\naccelerator.register_for_checkpointing(notes)"),
        only(p.peek == "before resume", "next(iter(A))"),
        only(p.stop and p.groups == "one added later", when("accelerator.saved_position().step > 2", _ADD_GROUP)),
        "start, step = accelerator.resume()" if p.stop else "start, step = 0, 0",
        only(p.peek == "after resume" or (p.peek == "each epoch" and not p.has_epochs), "next(iter(A))"),
        only(p.loop == "zip with an endless one", "others = endless(B)"),
        "seen, metrics, held = [], [], 0",
    )


def _functions(p):
    forward = "head(body(inputs))" if p.two_models else "model(inputs)"
    errors = "errors(batch)" if p.evaluated == "unprepared" else "accelerator.gather_for_metrics(errors(batch))"
    evaluated = "A" if p.evaluated == "training loader" else "held_out"
    return lines(
        "",
        under(
            f"def errors(batch{', noise=0' * p.input_noise}):",
            f"inputs = table[batch, :3]{' + noise' * p.input_noise}",
            f"return ({forward} - table[batch, 3:]).square().mean(1)",
        ),
        p.evaluation
        and under(
            "\n\n@torch.no_grad()\ndef evaluate():",
            f"metrics.append(torch.cat([{errors} for batch in {evaluated}]).mean().item())",
        ),
        only(p.in_hook and p.before_step, under("\n\ndef before_step(*_):", _before_step(p))),
        only(p.closure, under("\n\ndef closure():", _zero_grad(p), _backward(p), _before_step(p), "return loss")),
        "",
        only(p.in_hook and p.before_step, "\nfirst.register_step_pre_hook(before_step)"),
    )


def _loops(p):
    loops = [under(each, _batch(p)) for each in parts.LOOPS[p.loop]]
    if not p.has_epochs:
        return lines(*loops)
    # The manual's limit: a save after a first epoch that was left early counts as a stop in its middle.
    stops = f"stops and len(seen) >= {p.stop_batch}{' and epoch > 0' * (p.loop in ('slice', 'break'))}"
    return under(
        f"for epoch in range(start, {p.epochs}):",
        only(p.peek == "each epoch", "next(iter(A))"),
        *loops,
        only(p.loop == "slice", "notes['batches'] = 0"),
        only(p.evaluation == "after each epoch", "evaluate()"),
        only(p.scheduler and "epoch" in p.scheduling, f"scheduler.step({'metrics[-1]' * (p.scheduler == 'plateau')})"),
        parts.BETWEEN_EPOCHS[p.between_epochs],
        only(p.stop == "after an epoch", when(stops, _stop(p))),
    )


def _batch(p):
    """The body of the loop."""
    is_last = "accelerator.sync_gradients" if p.accumulates else "True"
    if p.accumulates_by != "accumulate":
        is_last = "held == 0"
    stops = f"stops and len(seen) >= {p.stop_batch}"
    stops += f" and {is_last}" if p.stop == "save_state" and p.accumulates and not p.stops_mid_step else ""
    return lines(
        "seen.append((batch, other))" if p.zips else "seen.append((batch,))",
        only(p.loop == "slice", "notes['batches'] = notes.get('batches', 0) + 1"),
        only(p.frozen_when not in (None, "True"), f"layer.requires_grad_(not {p.frozen_when})"),
        _training(p, is_last),
        when(
            is_last,
            only(p.groups == "one added later", when("step == 2", "weights[0].grad = None", _ADD_GROUP)),
            *[when(time, _after_step(p, name)) for name, time in p.after_step],
            "step += 1",
            only(p.evaluation == "every third step", when("step % 3 == 0", "evaluate()")),
            only(p.peek == "in a step", when("step == 2", "next(iter(A))")),
        ),
        only(p.stop and p.stop != "after an epoch", when(stops, _stop(p))),
    )


def _training(p, is_last):
    before_step = only(not p.in_hook and not p.closure, _before_step(p))
    schedules = p.scheduler and "epoch" not in p.scheduling
    zeroes_first = p.zero_grad == "before backward"
    if p.accumulates_by != "accumulate":
        blocks = [f"accelerator.no_sync({each}) if held else contextlib.nullcontext()" for each in _models(p)]
        return lines(
            f"held = (held + 1) % {p.accumulation}",
            under(f"with {', '.join(blocks)}:", _backward(p)) if "no_sync" in p.accumulates_by else _backward(p),
            when(is_last, before_step, _steps(p), only(schedules, "scheduler.step()"), _zero_grad(p)),
        )
    code = lines(
        only(not p.closure and zeroes_first, _zero_grad(p)),
        only(not p.closure, _backward(p)),
        when(is_last, before_step),
        _steps(p),
        only(schedules, when(is_last if p.scheduling == "unprepared" else "True", "scheduler.step()")),
        only(not zeroes_first, when(is_last if p.zero_grad in parts.GUARDED else "True", _zero_grad(p))),
    )
    return under(f"with accelerator.accumulate({', '.join(_models(p))}):", code) if p.accumulates else code


def _backward(p):
    first = f"errors(batch{', 0.1 * randn(len(batch), 3)' * p.input_noise}).mean()"
    # In the oracle, a stored turn holds a batch for each rank, also where a short step has a use for one only.
    other = "other[: len(batch)]" if p.global_batches and p.loop == "zip with a cycle" else "other"
    second = f"errors({other}).mean()" if p.zips else only(p.two_losses, "errors(batch).sqrt().mean()")
    share = f" / {p.accumulation}" if p.accumulates_by != "accumulate" else ""
    backward = f"accelerator.backward(loss{share}{', weight=len(batch)' * p.weighted})"
    if p.two_losses and not p.closure:
        return lines(f"loss = {first}", backward, f"loss = {second}", backward)
    return lines(f"loss = {' + '.join(filter(None, [first, second]))}", backward)


def _before_step(p):
    code = lines(*[when(time, parts.BEFORE_STEP[name]) for name, time in p.before_step])
    return code.replace("in trained", "in [each for each in weights if each.grad is not None]")


def _steps(p):
    second = only(p.second_optimizer, when(p.second_steps_when, "second.step()"))
    return lines(f"first.step({'closure' * p.closure})", second)


def _zero_grad(p):
    form = parts.ZERO_GRAD[p.zero_grad]
    first, *second = [form.format(optimizer=name, weights=weights) for name, weights in _optimizers(p).items()]
    return lines(first, *[when(p.second_steps_when, each) for each in second if each != first])


def _after_step(p, name):
    code = parts.AFTER_STEP[name]
    gathers = p.shard_optimizer and "optimizer.state_dict()" in code
    return lines(only(gathers, "optimizer.consolidate_state_dict(to=None)"), code)


def _stop(p):
    if p.stop == "signal":
        return lines("stops = False", "signal.raise_signal(signal.SIGTERM)")
    return lines(only(p.stop != "crash", "accelerator.save_state()"), "sys.exit()")
