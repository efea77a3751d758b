import bitsandbytes as bnb
import pytest
import torch
from torch import nn

from paceline import (
    Accelerator,
    SettingError,
    cpu_offload,
    dispatch_model,
    load_checkpoint_and_dispatch,
)
from paceline.utils import BnbQuantizationConfig, load_and_quantize_model, set_module_tensor_to_device
from tests.support.big_models import TOKENS, assert_runs_like, empty_net, net, save
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__, timeout=600)
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_compute_dtype": "fp32"}
CONFIGS = {
    "int8": BnbQuantizationConfig(load_in_8bit=True, torch_dtype="fp32"),
    "fp4": BnbQuantizationConfig(**FOUR_BITS),
    "nf4": BnbQuantizationConfig(**FOUR_BITS, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
}
ON_DISK = {"": "cpu", "blocks.1": "disk"}
WIDTH = 64
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")


def by_bitsandbytes_alone(kind):
    model = net(width=WIDTH)
    for name, layer in list(model.blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            shape = layer.in_features, layer.out_features
            if kind == "int8":
                twin = bnb.nn.Linear8bitLt(*shape, has_fp16_weights=False, threshold=6.0)
            else:
                twin = bnb.nn.Linear4bit(*shape, True, torch.float32, kind == "nf4", kind)
            twin.load_state_dict(layer.state_dict())
            model.blocks.set_submodule(name, twin.to("cpu"))
    return model


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("source", ["model", "checkpoint", "quantised checkpoint"])
@pytest.mark.parametrize("device_map", [None, ON_DISK])
def test_the_result_is_bitsandbytes_own(tmp_path, kind, source, device_map):
    reference = by_bitsandbytes_alone(kind)
    model, weights = net(width=WIDTH), None
    if source != "model":
        model, weights = empty_net(width=WIDTH), save(model if source == "checkpoint" else reference, tmp_path)
    with paceline_warnings() as warnings:
        model = load_and_quantize_model(model, CONFIGS[kind], weights, device_map, offload_folder=tmp_path / "offload")
    assert_runs_like(model, reference)
    layer = model.blocks[1].up
    assert layer.weight.nbytes == 2 * WIDTH * WIDTH // (1 if kind == "int8" else 2)
    assert layer.weight.is_meta == (device_map is not None) and not warnings
    assert kind != "int8" or (layer.state.CB is None) == (device_map is not None)
    assert type(model.head) is nn.Linear and model.head.weight is model.embed.weight


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_quantised_model_that_has_run_can_be_offloaded(kind):
    model = by_bitsandbytes_alone(kind)
    model(TOKENS)
    assert_runs_like(cpu_offload(model), by_bitsandbytes_alone(kind))


@pytest.mark.parametrize("kind", CONFIGS)
def test_setting_a_quantised_weight_quantises_the_value(kind):
    model = by_bitsandbytes_alone(kind)
    set_module_tensor_to_device(model, "blocks.0.up.weight", "cpu", net(width=WIDTH).blocks[0].up.weight)
    assert_runs_like(model, by_bitsandbytes_alone(kind))


def test_the_budget_counts_quantised_sizes(tmp_path):
    weights = save(net(width=WIDTH), tmp_path)  # 200 kB.
    model = load_and_quantize_model(empty_net(width=WIDTH), CONFIGS["fp4"], weights, "auto", None, {"cpu": "40KB"})
    assert model.hf_device_map == {"": "cpu"}


def test_named_modules_keep_their_precision():
    config = BnbQuantizationConfig(load_in_4bit=True, skip_modules=["blocks.0"], keep_in_fp32_modules=["down"])
    blocks = load_and_quantize_model(net(width=WIDTH), config).blocks
    found = [blocks[0].up.weight.dtype, blocks[1].up.weight.dtype, blocks[1].down.weight.dtype]
    assert found == [torch.float16, torch.uint8, torch.float32]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"load_in_8bit": True, "load_in_4bit": True},
        {"load_in_8bit": "yes"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "int4"},
        {"load_in_4bit": True, "torch_dtype": "fp64"},
        {"load_in_8bit": True, "skip_modules": "head"},
    ],
)
def test_a_bad_config_is_refused(options):
    with pytest.raises(SettingError, match=r"must be|exactly one"):
        BnbQuantizationConfig(**options)


def test_a_failed_load_leaves_the_model_as_it_was(tmp_path):
    with pytest.raises(SettingError, match="Pass weights_location"):
        load_and_quantize_model(empty_net(), CONFIGS["fp4"])
    model = net()
    with pytest.raises(ValueError, match="has the shape"):
        load_and_quantize_model(model, CONFIGS["fp4"], save(net(width=4), tmp_path))
    with pytest.raises(SettingError, match="Pass offload_folder"):
        load_and_quantize_model(model, CONFIGS["fp4"], device_map=ON_DISK)
    assert_runs_like(model, net())


@cases.on(1, 2)
def test_training_quantised_weights_points_to_peft():
    model = load_and_quantize_model(net(width=WIDTH), CONFIGS["nf4"])
    with pytest.raises(SettingError, match=r"blocks\.0\.up\.weight.*PEFT"):
        Accelerator().prepare(model, torch.optim.AdamW(model.parameters()))
    Accelerator().prepare(model, torch.optim.AdamW([model.embed.weight]))


@cases.on(2)
def test_distributed_training_refuses_offloaded_and_spread_models(folder):
    accelerator = Accelerator()
    spread = dispatch_model(net(), {"": "cpu", "blocks.1": "meta"}, main_device="cpu")
    for model in (dispatch_model(net(), ON_DISK, offload_dir=folder), cpu_offload(net()), spread):
        with pytest.raises(SettingError, match="Load it without a device_map"):
            accelerator.prepare(model)
    evaluated = accelerator.prepare_model(dispatch_model(net(), ON_DISK, offload_dir=folder), evaluation_mode=True)
    assert_runs_like(evaluated, net())
    assert_runs_like(accelerator.prepare(cpu_offload(net().requires_grad_(False))), net())
    on_one_device = accelerator.prepare(dispatch_model(net(), {"": "cpu"}))
    assert isinstance(on_one_device, nn.parallel.DistributedDataParallel)


@cases.on(1)
def test_one_process_prepares_and_saves_an_offloaded_model(folder):
    accelerator = Accelerator()
    with paceline_warnings() as warnings:
        model = accelerator.prepare(dispatch_model(net(), ON_DISK, offload_dir=folder))
    assert accelerator.verify_device_map(model) and "Offloaded weights do not train" in warnings[0]
    assert_runs_like(model, net())
    accelerator.save_model(model, folder / "saved")
    assert_runs_like(load_checkpoint_and_dispatch(empty_net(), folder / "saved", "auto", strict=True), net())
