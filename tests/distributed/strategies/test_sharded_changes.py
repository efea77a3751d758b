"""Under sharding: changes of what is trainable after `prepare`, and the comparison of replicas.

This also covers the look into FSDP's records of its parameters.
"""

import deepspeed  # noqa: F401
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from paceline import Accelerator, PacelineError
from paceline import FullyShardedDataParallelPlugin as Plugin
from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline.utils import gather_object
from tests.support import changing_models as changes
from tests.support import trainers
from tests.support.changing_models import CHANGES, Network, assert_trains_as_plain_pytorch, fit
from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import STRATEGIES, adamw, llama, rank, samples, train, zero

cases = Cases(__file__)


def by_layer(**options):
    return Plugin(auto_wrap_policy="size_based_wrap", min_num_params=1, **options)


@cases.on(2)
def test_fsdp_follows_every_change():
    for change in CHANGES:
        for plugin in (Plugin(), by_layer()):
            assert_trains_as_plain_pytorch(change, Accelerator(fsdp_plugin=plugin))


@cases.on(2)
def test_fsdp_follows_in_mixed_precision_and_after_an_evaluation():
    def evaluate(model):
        with torch.no_grad():
            model(torch.ones(1, 4))

    assert_trains_as_plain_pytorch(changes.unfreeze, Accelerator(fsdp_plugin=by_layer(), mixed_precision="bf16"), 1e-2)
    for change in (changes.unfreeze, changes.freeze):
        model = fit(change, Accelerator(fsdp_plugin=by_layer(reshard_after_forward=False)), after_step=evaluate)
        evaluate(model)  # It leaves the whole weights in place.
        torch.testing.assert_close(list(model.parameters()), list(fit(change).parameters()), atol=1e-5, rtol=0)


@cases.on(2)
def test_fsdp_refuses_a_weight_that_it_would_overwrite():
    model = Accelerator(fsdp_plugin=Plugin()).prepare(Network())
    model.head.weight = nn.Parameter(torch.ones(2, 4))
    with pytest.raises(PacelineError, match=r"head\.weight was replaced"):
        model(torch.ones(1, 4))


@cases.on(2)
def test_deepspeed_refuses_what_it_would_not_follow():
    for stage in (2, 3):
        for change, text in [
            (changes.unfreeze, "body.weight was unfrozen"),
            (changes.freeze, "middle.weight was frozen"),
            (changes.replace_head, "Add the group before prepare"),
        ]:
            with pytest.raises(PacelineError, match=text):
                fit(change, Accelerator(**zero(stage)))
    assert_trains_as_plain_pytorch(changes.unfreeze, Accelerator(**zero(0, gradient_clipping=0)))


def alarms_around_a_fault(options, folder):
    accelerator, bare, found = Accelerator(**options, replica_check_every=1), llama(), []
    model, optimizer, loader = accelerator.prepare(bare, adamw(bare), DataLoader(samples(4), 1))
    for is_faulty in (False, True):
        with paceline_warnings() as warnings:
            if is_faulty:
                local_tensor(bare.model.norm.weight.data)[0] += 0.01 * (rank() == 1)
                accelerator.save_model(model, folder)
            else:
                train(accelerator, model, optimizer, loader)
        found.append(gather_object([each for each in warnings if "replicas" in each]))
    assert not found[0] and len(found[1]) == 1 and "parameter is model.norm.weight" in found[1][0], found
    return found[1][0]


@cases.on(2)
def test_replicas_are_compared_under_zero_and_tensor_parallelism(folder):
    for name in ("ZeRO 1", "ZeRO 2", "TP 2"):
        alarms_around_a_fault(STRATEGIES[name](), folder)


@cases.on(4)
def test_each_shard_is_compared_along_the_replica_axis(folder):
    text = alarms_around_a_fault(STRATEGIES["HSDP 2x2"](), folder)
    assert "on rank 1;" in text and "on rank 3." in text


@cases.on(2)
def test_replicas_are_compared_under_trainer(folder):
    class Fault(TrainerCallback):
        def on_step_end(self, args, state, control, model, **options):
            model.lm_head.weight.data[0, 0] += 0.01 * (state.global_step == 3 and rank() == 1)

    for steps, occasion in [(3, "in the save of step 3"), (8, "after step 8")]:
        saving = {"save_strategy": "steps", "save_steps": 3} if steps == 3 else {}
        model, extra = trainers.language_model(), {"callbacks": [Fault()]}
        trainer = trainers.build(folder, model, trainers.sequences(), extra=extra, max_steps=steps, **saving)
        with paceline_warnings() as warnings:
            trainer.train()
        (text,) = gather_object([each for each in warnings if "replicas" in each])
        assert occasion in text and "lm_head.weight" in text
