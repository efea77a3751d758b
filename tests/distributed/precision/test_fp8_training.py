"""A tiny Llama in emulated FP8, against plain PyTorch in bf16."""

import copy
import json
import os
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh
from torchao.float8 import Float8LinearConfig, ScalingGranularity

from paceline import Accelerator, FullyShardedDataParallelPlugin, SettingError
from paceline._internal.launch.planning import plan_job
from paceline.commands.launch import launch_command_parser
from paceline.utils import (
    AORecipeKwargs,
    AutocastKwargs,
    DistributedDataParallelKwargs,
    FP8RecipeKwargs,
    MSAMPRecipeKwargs,
    TorchDynamoPlugin,
    convert_model_to_fp8_ao,
    get_grad_scaler,
    get_mixed_precision_context_manager,
    has_ao_layers,
)
from tests.support.harness import Cases, paceline, paceline_warnings
from tests.support.llama import CONVERTED, assert_follows_bf16, fp8_layers, llama, prepare, tokens, train
from tests.support.traffic import gradients_and_traffic, wide_model

cases = Cases(__file__)


def config_after_training(backend, **arguments):
    accelerator = Accelerator(**arguments)
    model, optimizer = prepare(accelerator)
    assert (accelerator.mixed_precision, accelerator.fp8_backend) == ("fp8", backend)
    layers = fp8_layers(accelerator.unwrap_model(model))
    assert len(layers) == CONVERTED
    assert not {"model.layers.0.self_attn.q_proj", "lm_head"} & layers.keys()
    assert_follows_bf16(train(accelerator, model, optimizer))
    return layers["model.layers.1.mlp.up_proj"].config


def is_rowwise(config):
    return config.cast_config_weight.scaling_granularity is ScalingGranularity.AXISWISE


@cases.on(1)
def test_the_default_is_torchao_with_one_warning_about_emulation():
    with paceline_warnings() as texts:
        config = config_after_training("AO", mixed_precision="fp8")
    assert config.emulate and config.pad_inner_dim and not is_rowwise(config)
    assert len(texts) == Accelerator().is_main_process
    assert all("checking numerics" in text and "not faster" in text for text in texts)


@cases.on(1)
def test_recipe_objects():
    given = Float8LinearConfig(round_scales_to_power_of_2=True)
    config = config_after_training("AO", mixed_precision="fp8", kwargs_handlers=[AORecipeKwargs(given)])
    assert config.round_scales_to_power_of_2 and not config.pad_inner_dim
    assert is_rowwise(config_after_training("AO", kwarg_handlers=[AORecipeKwargs(recipe_name="rowwise_with_gw_hp")]))
    config_after_training("MSAMP", mixed_precision="bf16", kwargs_handlers=[MSAMPRecipeKwargs("o1")])


@cases.on(1)
def test_mappings():
    assert is_rowwise(config_after_training("AO", fp8_config={"Backend": "ao", "recipe_name": "ROWWISE"}))
    cast = {"target_dtype": "float8_e4m3fn", "scaling_type": None}
    fields = {"pad_inner_dim": True, "emulate": None, "cast_config_grad_output": cast}
    fields["gemm_config_output"] = {"use_fast_accum": "false"}
    config = config_after_training("AO", mixed_precision="FP8", fp8_config={"backend": "AO", "config": fields})
    assert config.pad_inner_dim and not config.gemm_config_output.use_fast_accum
    assert config.cast_config_grad_output.target_dtype is torch.float8_e4m3fn
    with pytest.raises(SettingError, match=r"torchao refuses.*incompatible operand"):
        Accelerator(fp8_config={"config": {"cast_config_input": {"scaling_type": "disabled"}}})


@cases.on(1)
def test_flags(folder):
    (folder / "empty.yaml").write_text("num_processes: 1")
    flags = ["--config_file", str(folder / "empty.yaml"), "--fp8_backend", "msamp", "--fp8_opt_level", "o1", __file__]
    os.environ.update(plan_job(vars(launch_command_parser().parse_args(flags)), __file__, []).environment)
    config_after_training("MSAMP")
    model = nn.Linear(2, 2)
    assert type(Accelerator().prepare(torch.optim.SGD(model.parameters())).optimizer) is torch.optim.SGD  # Not O2.


@pytest.mark.slow
def test_a_config_file_through_the_launcher(tmp_path):
    (tmp_path / "fp8.yaml").write_text(
        "mixed_precision: FP8\nfp8_config:\n  backend: ao\n  config:\n    emulate: null\n"
        "    round_scales_to_power_of_2: true\n    gemm_config_output: {use_fast_accum: false}\n"
    )
    (tmp_path / "train.py").write_text(
        "import json, accelerate\n"
        "from tests.support.llama import *\n"
        "accelerator = accelerate.Accelerator()\n"
        "model, optimizer = prepare(accelerator)\n"
        "rounded = [layer.config.round_scales_to_power_of_2 for layer in fp8_layers(model).values()]\n"
        "print(json.dumps([rounded, train(accelerator, model, optimizer)]))\n"
    )
    output = paceline("launch", "--cpu", "--config_file", tmp_path / "fp8.yaml", tmp_path / "train.py").stdout
    rounded, losses = json.loads(output.splitlines()[-1])
    assert rounded == [True] * CONVERTED
    assert_follows_bf16(losses)


@cases.on(1)
def test_the_widely_copied_msamp_example():
    with paceline_warnings() as texts:
        recipe = FP8RecipeKwargs(backend="msamp", optimization_level="O2")
        config_after_training("MSAMP", mixed_precision="fp8", kwargs_handlers=[recipe])
    assert sum("MS-AMP" in text for text in texts) == Accelerator().is_main_process


@cases.on(1)
def test_layers_round_to_fp8_and_keep_their_identity():
    class Special(nn.Linear):
        pass

    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(2)), Special(16, 16), nn.Linear(16, 8), nn.Linear(8, 8))
    layer, weights, calls = model[1], list(model.parameters()), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    inputs = torch.randn(16, 16)
    exact = layer(inputs)
    Accelerator(mixed_precision="fp8").prepare(model)
    assert fp8_layers(model) == {"1": layer}
    assert all(old is new for old, new in zip(weights, model.parameters(), strict=True))
    assert 0.01 < (layer(inputs) - exact).norm() / exact.norm() < 0.1
    assert len(calls) == 2
    assert fp8_layers(copy.deepcopy(model)).keys() == {"1"}
    Accelerator(mixed_precision="no").prepare(model)
    assert not has_ao_layers(model) and torch.equal(layer(inputs), exact)


@cases.on(1)
def test_inference_mode_gives_the_same_outputs():
    for recipe in ("tensorwise", "rowwise"):
        model = Accelerator(fp8_config={"recipe_name": recipe}).prepare(llama()).eval()
        with torch.inference_mode():
            found = model(input_ids=tokens()).logits
        assert torch.equal(found, model(input_ids=tokens()).logits)


@cases.on(1)
def test_a_module_filter_decides_alone():
    recipe = AORecipeKwargs(module_filter_func=lambda module, name: "down_proj" in name or name == "lm_head")
    expected = {"model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj", "lm_head"}
    assert fp8_layers(Accelerator(kwargs_handlers=[recipe]).prepare(llama())).keys() == expected
    model = llama()
    convert_model_to_fp8_ao(model, module_filter_func=recipe.module_filter_func)
    assert fp8_layers(model).keys() == expected
    with paceline_warnings() as texts:
        Accelerator(mixed_precision="fp8").prepare(nn.Sequential(*(nn.Linear(10, 10) for _ in range(3))))
    assert "No layer of this Sequential was converted" in texts[-1]


@cases.on(1)
def test_overruled_fp8_is_never_silent():
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp8"
    with paceline_warnings() as texts:
        accelerator = Accelerator(mixed_precision="bf16")
    assert accelerator.fp8_backend is None and not has_ao_layers(accelerator.prepare(llama()))
    assert len(texts) == 1 and "FP8 is off" in texts[0]


@cases.on(1)
def test_precision_helpers():
    Accelerator(mixed_precision="fp8")
    square = torch.ones(2, 2)
    for arguments, dtype in [((), torch.float32), ((True,), torch.bfloat16), ((True, AutocastKwargs(False)), None)]:
        with get_mixed_precision_context_manager(*arguments):
            assert (square @ square).dtype is (dtype or torch.float32)
    assert get_grad_scaler(init_scale=8.0).scale(torch.ones(())) == 8


@cases.on(3)
def test_o1_sends_a_quarter_of_the_gradient_bytes():
    exact, plain = gradients_and_traffic(Accelerator(mixed_precision="fp8"))
    accelerator = Accelerator(fp8_config={"opt_level": "O1"})
    rounded, small = gradients_and_traffic(accelerator)
    assert plain == {"gloo:all_reduce": 4 * len(exact)}
    assert small.keys() == {"gloo:all_to_all", "gloo:all_gather"}
    # Of what a process gives to each collective, it sends these multiples of (n - 1) / n.
    sent = small["gloo:all_to_all"] + accelerator.num_processes * small["gloo:all_gather"]
    assert 0.25 < sent / (2 * plain["gloo:all_reduce"]) < 0.26
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.05
    assert all(torch.equal(each, rounded) for each in accelerator.gather(rounded[None]))


@cases.on(3)
def test_fsdp_gathers_weights_that_do_not_divide_evenly_in_bf16():
    accelerator = Accelerator(mixed_precision="fp8", fsdp_plugin=FullyShardedDataParallelPlugin())
    model = accelerator.prepare(llama())
    accelerator.backward(model(input_ids=tokens(), labels=tokens()).loss)
    assert [type(layer.weight.to_local()) for layer in fp8_layers(model).values()] == [torch.Tensor] * CONVERTED


@cases.on(3)
def test_o1_keeps_zeros_passes_on_an_overflow_and_refuses_another_hook():
    accelerator = Accelerator(fp8_config={"opt_level": "O1"})
    model = accelerator.prepare(wide_model())
    accelerator.backward(model(torch.ones(1, 128)).sum() * 0)
    assert not any(parameter.grad.any() for parameter in model.parameters())
    accelerator.backward(model(torch.ones(1, 128)).sum() * (torch.inf if accelerator.process_index else 1))
    assert not model.module[2].bias.grad.isfinite().any()
    handlers = [MSAMPRecipeKwargs(), DistributedDataParallelKwargs(comm_hook="fp16")]
    with pytest.raises(SettingError, match="communication hook contradicts the FP8 level O2"):
        Accelerator(kwargs_handlers=handlers).prepare(wide_model())


def first_moment_bytes_per_weight(optimizer):
    held = [value for state in optimizer.state.values() for name, value in state.items() if name != "exp_avg_sq"]
    return sum(value.nbytes for value in held) / sum(parameter.numel() for parameter in optimizer.state)


@cases.on(1)
def test_o2_keeps_a_byte_per_weight_and_the_earlier_scheduler_works():
    accelerator, model = Accelerator(fp8_config={"opt_level": "O2"}), llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.004)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    hook = mock.Mock(return_value=None)
    optimizer.register_step_post_hook(hook)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*scheduler.*")
        for _ in range(2):
            train(accelerator, model, optimizer, steps=1)
            scheduler.step()
    assert 1 <= first_moment_bytes_per_weight(optimizer) < 1.01
    assert optimizer.param_groups[0]["lr"] == 0.001 and hook.call_count == 2


@cases.on(1)
def test_o2_refuses_other_optimizers():
    accelerator, weights = Accelerator(fp8_config={"opt_level": "O2"}), [nn.Parameter(torch.ones(2))]
    with pytest.raises(SettingError, match=r"optimizer is torch.optim.sgd.SGD\. Use torch.optim.Adam"):
        accelerator.prepare(torch.optim.SGD(weights))
    with pytest.raises(SettingError, match="capturable"):
        accelerator.prepare(torch.optim.Adam(weights, capturable=True))


@cases.on(1)
def test_o2_follows_adam_for_gradients_of_any_size_and_comes_to_rest():
    accelerator = Accelerator(fp8_config={"opt_level": "O2"})
    sizes = torch.logspace(-7, 3, 500)
    for kind, options, noise in [
        (torch.optim.AdamW, {"weight_decay": 0.01, "fused": True}, 0.05),
        (torch.optim.Adam, {"betas": (0.97, 0.99), "amsgrad": True, "maximize": True}, 0.12),
    ]:
        torch.manual_seed(0)
        ours, theirs = nn.Parameter(torch.ones(500)), nn.Parameter(torch.ones(500))
        optimizers = accelerator.prepare(kind([ours], **options)), kind([theirs], **options)
        for step in range(600):
            ours.grad = theirs.grad = (torch.randn(500) + 0.5) * sizes * (step < 100)
            for optimizer in optimizers:
                optimizer.step()
        assert (ours - theirs).norm() / (theirs - 1).norm() < noise
        assert abs((ours - 1).mean() / (theirs - 1).mean() - 1) < 0.015
        assert (optimizers[0].state_dict()["state"][0]["exp_avg"] / sizes).abs().max() < 1e-3


@cases.on(1)
def test_o2_resumes_exactly_and_shares_checkpoints_with_plain_adam():
    accelerator = Accelerator(fp8_config={"opt_level": "O2"})
    model, optimizer = prepare(accelerator)
    train(accelerator, model, optimizer, steps=2)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    unbroken = train(accelerator, model, optimizer, steps=3)
    for level, tolerance in (("O1", 0.01), ("O2", 0)):
        accelerator = Accelerator(fp8_config={"opt_level": level})
        model, optimizer = prepare(accelerator)
        model.load_state_dict(weights)
        optimizer.load_state_dict(copy.deepcopy(state))
        assert round(first_moment_bytes_per_weight(optimizer)) == {"O1": 4, "O2": 1}[level]
        torch.testing.assert_close(train(accelerator, model, optimizer, steps=3), unbroken, atol=tolerance, rtol=0)


@cases.on(1)
def test_o2_runs_a_function_that_the_script_put_around_step():
    accelerator, calls = Accelerator(fp8_config={"opt_level": "O2"}), []
    weights = [nn.Parameter(torch.ones(50)) for _ in range(2)]
    wrapped, usual = (torch.optim.AdamW([each]) for each in weights)
    step = wrapped.step
    wrapped.step = lambda: calls.append(step())
    optimizers = accelerator.prepare(wrapped, usual)
    for _ in range(5):
        weights[0].grad = weights[1].grad = torch.randn(50)
        for optimizer in optimizers:
            optimizer.step()
    assert len(calls) == 5 and round(first_moment_bytes_per_weight(optimizers[0])) == 1
    assert torch.equal(*weights)


@cases.on(2)
def test_o2_adds_up_a_partial_gradient():
    accelerator, mesh = Accelerator(fp8_config={"opt_level": "O2"}), init_device_mesh("cpu", (2,))
    weight = nn.Parameter(DTensor.from_local(torch.zeros(4), mesh, [Replicate()]))
    optimizer = accelerator.prepare(torch.optim.Adam([weight], lr=0.1))
    weight.grad = DTensor.from_local(torch.full((4,), [3.0, -1.0][accelerator.process_index]), mesh, [Partial()])
    optimizer.step()
    torch.testing.assert_close(weight.detach().to_local(), torch.full((4,), -0.1))


@cases.on(1)
def test_o2_of_a_fused_optimizer_lets_a_scaler_skip_an_overflow():
    weight, scaler = nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam([weight], fused=True)
    Accelerator(fp8_config={"opt_level": "O2"}).prepare(optimizer)
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert weight.tolist() == [1, 1]


@cases.on(1)
def test_a_layer_that_is_a_compiled_region_can_be_prepared_again():
    repeated = nn.Sequential(nn.Tanh(), nn.Tanh())
    model, inputs = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)), repeated), torch.randn(16, 16)
    exact, plugin = model(inputs), TorchDynamoPlugin("eager", use_regional_compilation=True)
    Accelerator(mixed_precision="fp8", dynamo_plugin=plugin).prepare(model)
    assert "forward" in vars(model[1])
    Accelerator(mixed_precision="fp8").prepare(model)
    assert fp8_layers(model).keys() == {"1"}
    with torch.compiler.set_stance("force_eager"):
        assert 0 < (model(inputs) - exact).norm() / exact.norm() < 0.1
        assert torch.equal(Accelerator(mixed_precision="no").prepare(model)(inputs), exact)
