import copy
import json
import os
import pickle
import shutil
import sys
import threading

import pytest
import torch
from torch import nn

from paceline import (
    PacelineWarning,
    SettingError,
    UsageError,
    cpu_offload,
    disk_offload,
    dispatch_model,
    init_empty_weights,
    init_on_device,
    load_checkpoint_and_dispatch,
    load_checkpoint_in_model,
)
from paceline._internal.bigmodel import progress
from paceline._internal.bigmodel.mmap_tensors import is_mapped, map_safetensors
from paceline.hooks import remove_hook_from_submodules
from paceline.utils import (
    OffloadedWeightsLoader,
    get_state_dict_offloaded_model,
    load_offloaded_weight,
    load_offloaded_weights,
    load_state_dict,
    offload_state_dict,
    offload_weight,
)
from tests.support.big_models import TOKENS, Net, assert_runs_like, empty_net, net, save

ON_DISK = {"embed": "cpu", "blocks": "disk", "head": "cpu"}


def test_empty_weights_keep_ties_and_buffers():
    model = empty_net()
    assert all(each.is_meta and each.requires_grad for each in model.parameters())
    assert model.head.weight is model.embed.weight
    assert not any(each.is_meta for each in model.buffers())
    with init_empty_weights(include_buffers=True):
        assert all(each.is_meta for each in Net().buffers())
    assert not Net().embed.weight.is_meta


def test_empty_weights_end_with_their_block_and_stay_in_their_thread():
    made = []
    with pytest.raises(ZeroDivisionError), init_empty_weights():
        thread = threading.Thread(target=lambda: made.append(nn.Linear(1, 1)))
        thread.start()
        thread.join()
        with init_on_device("cpu"):
            made.append(nn.Linear(1, 1))
        made.append(nn.Linear(1, 1))
        raise ZeroDivisionError
    assert [each.weight.is_meta for each in [*made, nn.Linear(1, 1)]] == [False, False, True, False]


@pytest.mark.parametrize("form", ["safetensors", "bin", "legacy"])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize(
    "device_map",
    [
        None,
        "auto",
        "cpu",
        ON_DISK,
        {"": "disk"},
        {"": "cpu", "blocks.1.up": "disk", "blocks.2.gain": "disk", "head": "disk"},
    ],
)
def test_every_format_loads_onto_every_map(tmp_path, form, shards, device_map, offload_buffers):
    model = load_checkpoint_and_dispatch(
        empty_net(),
        save(net(), tmp_path / "weights", form, shards),
        device_map,
        offload_folder=tmp_path / "offload",
        offload_buffers=offload_buffers,
        strict=True,
    )
    assert_runs_like(model, net())
    assert model.head.weight is model.embed.weight
    if device_map == ON_DISK:
        assert model.blocks[0].up.weight.is_meta and model.blocks[0].shift.is_meta == offload_buffers
        assert (tmp_path / "offload").exists() == (form == "legacy")
    torch.testing.assert_close(get_state_dict_offloaded_model(model), dict(net().state_dict()))


@pytest.mark.parametrize("strategy", ["auto", "balanced", "balanced_low_0", "sequential"])
def test_a_budget_sends_the_rest_to_disk_without_any_folder(tmp_path, strategy):
    model = load_checkpoint_and_dispatch(empty_net(), save(net(), tmp_path), strategy, {"cpu": 3000}, ["Block"])
    assert model.hf_device_map == {"embed": "cpu", "blocks.0": "cpu", "head": "cpu"} | dict.fromkeys(
        ["blocks.1", "blocks.2"], "disk"
    )
    assert_runs_like(model, net())


def test_offloaded_weights_are_used_in_place_and_resident_ones_are_copies(tmp_path):
    model = load_checkpoint_and_dispatch(empty_net(), save(net(), tmp_path), ON_DISK)
    layer, seen = model.blocks[0].up, []
    layer._old_forward = lambda x, forward=layer._old_forward: (seen.append(layer.weight), forward(x))[1]
    model(TOKENS)
    assert is_mapped(seen[0]) and seen[0].data_ptr() == layer._hf_hook.weights_map["weight"].data_ptr()
    assert seen[0].untyped_storage().nbytes() == seen[0].nbytes
    assert not is_mapped(model.embed.weight)


def test_writing_to_a_mapped_weight_leaves_the_file_alone(tmp_path):
    file = save(net(), tmp_path) / "model.safetensors"
    before = file.read_bytes()
    model = load_checkpoint_and_dispatch(empty_net(), file, ON_DISK)
    model.blocks[0].up._hf_hook.weights_map["weight"].zero_()
    assert file.read_bytes() == before
    assert_runs_like(load_checkpoint_and_dispatch(empty_net(), file, ON_DISK), net())


@pytest.mark.parametrize("form", ["safetensors", "bin"])
@pytest.mark.parametrize("in_place", [False, True])
def test_an_overwritten_checkpoint_never_gives_other_weights(tmp_path, form, in_place):
    (file,), (other,) = (save(net(seed), tmp_path / str(seed), form).iterdir() for seed in (0, 1))
    os.utime(file, (0, 0))  # The clock may not tick between two writes.
    model = load_checkpoint_and_dispatch(empty_net(), file, ON_DISK)
    if not in_place:
        other.replace(file)
        assert_runs_like(model, net())
        file.unlink()
        assert_runs_like(model, net())
        return
    shutil.copyfile(other, file)
    for use in (
        lambda: model(TOKENS),
        lambda: get_state_dict_offloaded_model(model),
        lambda: model.blocks[0].up._hf_hook.weights_map["weight"],
    ):
        with pytest.raises(ValueError, match=f"{file.name} was modified"):
            use()


def test_a_map_that_breaks_a_tie_says_so():
    with pytest.warns(PacelineWarning, match=r"tied embed\.weight.*head\.weight on different devices"):
        dispatch_model(net(), {"": "cpu", "head": "meta"}, main_device="cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file and Linux's overcommit rules")
def test_a_file_far_larger_than_ram_can_be_mapped(tmp_path):
    size, file = 2**40, tmp_path / "model.safetensors"
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with open(file, "wb") as out:
        out.write(len(header).to_bytes(8, "little") + header)
        out.seek(size - 1, 1)
        out.write(b"\x07")
    try:
        assert map_safetensors(file)["w"][-2:].tolist() == [0, 7]
    finally:
        file.unlink()


@pytest.mark.parametrize("has_folder", [False, True])
def test_another_dtype_is_rewritten_only_if_there_is_a_folder(tmp_path, has_folder):
    folder = tmp_path / "offload" if has_folder else None
    model = load_checkpoint_and_dispatch(
        empty_net(), save(net(), tmp_path), ON_DISK, offload_folder=folder, dtype=torch.float64
    )
    assert_runs_like(model, net().double())
    assert model.blocks[0].up._hf_hook.weights_map["weight"].dtype == torch.float64
    assert (tmp_path / "offload" / "blocks.0.up.weight.dat").exists() == has_folder
    remove_hook_from_submodules(model)
    assert is_mapped(model.blocks[0].up.weight)
    assert_runs_like(model, net().double())


def test_dtype_spares_integers_and_named_modules(tmp_path):
    def build():
        return nn.ModuleDict({"a": nn.Linear(2, 2), "ab": nn.BatchNorm1d(2)})

    model = build()
    load_checkpoint_in_model(model, save(build(), tmp_path), dtype="bfloat16", keep_in_fp32_modules=["a"])
    found = model["a"].weight.dtype, model["ab"].running_mean.dtype, model["ab"].num_batches_tracked.dtype
    assert found == (torch.float32, torch.bfloat16, torch.int64)


def test_loading_keeps_the_parameters_that_an_optimizer_holds(tmp_path):
    model = net(1)
    before = list(model.parameters())
    load_checkpoint_in_model(model, save(net(), tmp_path))
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert_runs_like(model, net())


@pytest.mark.parametrize("form", ["safetensors", "bin", "legacy"])
@pytest.mark.parametrize("kept", [0, 5, 0.5, -1])
def test_a_truncated_shard_is_named_and_the_model_is_untouched(tmp_path, form, kept):
    shard = next(save(net(), tmp_path, form, shards=3).glob("*-2.*"))
    data = shard.read_bytes()
    shard.write_bytes(data[: int(len(data) * kept) if kept == 0.5 else kept])
    model = net(1)
    with pytest.raises(ValueError, match=f"{shard.name} is cut short"):
        load_checkpoint_and_dispatch(model, tmp_path, ON_DISK, offload_folder=tmp_path / "offload")
    assert_runs_like(model, net(1))


@pytest.mark.parametrize("device_map", [None, ON_DISK])
def test_a_wrong_shape_names_the_file_the_key_and_both_shapes(tmp_path, device_map):
    save(net(), tmp_path, shards=2, edit=lambda state: state.update({"blocks.2.up.weight": torch.ones(3, 8)}))
    model = net(1)
    with pytest.raises(ValueError, match=r"blocks.2.up.weight .*\(3, 8\) in .*model-\d.safetensors, but \(16, 8\)"):
        load_checkpoint_and_dispatch(model, tmp_path, device_map)
    assert_runs_like(model, net(1))


def test_a_missing_key_is_never_silent(tmp_path):
    save(net(), tmp_path, edit=lambda state: state.pop("blocks.1.down.bias"))
    message = r"model.safetensors lacks blocks.1.down.bias \(8,\)"
    with pytest.raises(RuntimeError, match=message):
        load_checkpoint_in_model(net(), tmp_path, strict=True)
    with pytest.raises(RuntimeError, match=message):
        load_checkpoint_and_dispatch(empty_net(), tmp_path, ON_DISK)
    with pytest.warns(PacelineWarning, match=message):
        load_checkpoint_in_model(model := empty_net(), tmp_path, ON_DISK)
    with pytest.raises(ValueError, match=r"blocks\.1\.down\.bias is on the meta device"):
        dispatch_model(model, ON_DISK)


def test_an_unexpected_key_warns_or_with_strict_raises(tmp_path):
    save(net(), tmp_path, edit=lambda state: state.update(extra=torch.ones(1)))
    with pytest.warns(PacelineWarning, match="has extra"):
        load_checkpoint_in_model(empty_net(), tmp_path)
    with pytest.raises(RuntimeError, match="has extra"):
        load_checkpoint_in_model(empty_net(), tmp_path, strict=True)


def edit_index(folder, **entries):
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | entries}))


@pytest.mark.parametrize("name", ["../model.safetensors", "a/../../model.safetensors", "..\\x", "C:\\x", "ABSOLUTE"])
def test_an_index_cannot_lead_out_of_its_folder(tmp_path, name):
    outside = save(net(), tmp_path) / "model.safetensors"
    edit_index(save(net(), tmp_path / "inner", shards=2), **{"embed.weight": name.replace("ABSOLUTE", str(outside))})
    with pytest.raises(ValueError, match="outside its folder"):
        load_checkpoint_in_model(empty_net(), tmp_path / "inner")


def test_the_hub_caches_symbolic_links_work(tmp_path):
    (tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(save(net(), tmp_path / "blobs", shards=2).iterdir())):
        file.rename(file.with_name(str(number)))
        (tmp_path / "snapshot" / file.name).symlink_to(f"../blobs/{number}")
    assert_runs_like(load_checkpoint_and_dispatch(empty_net(), tmp_path / "snapshot", ON_DISK), net())


def test_an_index_that_disagrees_with_its_folder_names_the_file(tmp_path):
    edit_index(save(net(), tmp_path, shards=2), ghost="model-1.safetensors")
    with pytest.raises(ValueError, match=r"model-1\.safetensors lacks ghost"):
        load_checkpoint_in_model(empty_net(), tmp_path)
    (tmp_path / "model-0.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model-0\.safetensors, which holds .* is missing"):
        load_checkpoint_in_model(empty_net(), tmp_path)


def test_a_pickle_that_holds_more_than_weights_is_not_run(tmp_path):
    torch.save(net(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than weights"):
        load_checkpoint_in_model(empty_net(), tmp_path)


def by_checkpoint(seed, folder):
    weights = save(net(seed), folder / str(seed), "legacy")
    return load_checkpoint_and_dispatch(empty_net(), weights, ON_DISK, offload_folder=folder)


@pytest.mark.parametrize(
    "offload",
    [
        by_checkpoint,
        lambda seed, folder: disk_offload(net(seed), folder),
        lambda seed, folder: dispatch_model(net(seed), ON_DISK, offload_dir=folder),
    ],
)
def test_two_models_share_an_offload_folder(tmp_path, offload):
    first, second = offload(1, tmp_path), offload(2, tmp_path)
    assert_runs_like(first, net(1))
    assert_runs_like(second, net(2))


def test_two_models_share_a_folder_when_both_load_before_either_is_dispatched(tmp_path):
    models = {seed: empty_net() for seed in (1, 2)}
    for seed, model in models.items():
        load_checkpoint_in_model(model, save(net(seed), tmp_path / str(seed), "legacy"), ON_DISK, tmp_path)
    for seed, model in models.items():
        assert_runs_like(dispatch_model(model, ON_DISK, offload_dir=tmp_path), net(seed))


@pytest.mark.parametrize("fill", ["disk_offload", "safetensors", "bin", "legacy"])
def test_an_empty_model_finds_its_weights_in_an_offload_folder(tmp_path, fill):
    if fill == "disk_offload":
        disk_offload(net(), tmp_path, offload_buffers=True)
    else:
        weights = save(net(), tmp_path / "weights", fill)
        load_checkpoint_in_model(empty_net(), weights, {"": "disk"}, tmp_path, offload_buffers=True)
    with init_empty_weights(include_buffers=True):
        model = Net()
    for block in model.blocks:
        block.ramp = net().blocks[0].ramp
    assert_runs_like(disk_offload(model, tmp_path, offload_buffers=True), net())


def test_a_stale_offload_folder_is_refused_by_name(tmp_path):
    disk_offload(net(width=4), tmp_path)
    with pytest.raises(ValueError, match=r"embed.weight has the shape \(10, 4\) in .*embed.weight.dat, but \(10, 8\)"):
        disk_offload(empty_net(), tmp_path)
    (tmp_path / "embed.weight.dat").write_bytes(b"123")
    with pytest.raises(ValueError, match=r"embed\.weight\.dat has 3 bytes"):
        disk_offload(empty_net(width=4), tmp_path)


def test_offload_folders_hold_any_dtype_and_shape(tmp_path):
    state = {
        "half": torch.randn(2, 3).bfloat16().T,
        "scalar": torch.tensor(3),
        "none": torch.ones(0, 2),
        "flag": torch.tensor([True, False]),
    }
    offload_state_dict(tmp_path, state)
    torch.testing.assert_close(dict(OffloadedWeightsLoader(save_folder=tmp_path)), state)
    index = offload_weight(torch.ones(1, 2), "weight", tmp_path, {})
    assert load_offloaded_weight(tmp_path / "weight.dat", index["weight"]).tolist() == [[1, 1]]
    load_offloaded_weights(layer := nn.Linear(2, 1), index, tmp_path)
    assert layer.weight.tolist() == [[1, 1]] and not is_mapped(layer.weight)
    with pytest.raises(ValueError, match="would lead out"):
        offload_weight(torch.ones(1), "../weight", tmp_path)


@pytest.mark.parametrize("form", ["safetensors", "bin", "legacy"])
def test_load_state_dict_gives_tensors_that_outlive_their_file(tmp_path, form):
    file = next(save(net(), tmp_path, form).iterdir())
    state = load_state_dict(file, {"": "disk"})
    file.write_bytes(b"")
    torch.testing.assert_close(state["blocks.0.gain"], net().blocks[0].gain.detach())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_offloaded_model_is_independent(tmp_path, clone):
    model = load_checkpoint_and_dispatch(empty_net(), save(net(), tmp_path), ON_DISK)
    copied = clone(model)
    model.blocks[0].up._hf_hook.weights_map["weight"].zero_()
    model.embed.weight.data.zero_()
    assert_runs_like(copied, net())


def test_a_model_can_be_dispatched_again_and_freed_but_not_moved(tmp_path):
    model = cpu_offload(net())
    dispatch_model(model, {"": "disk"}, offload_dir=tmp_path)
    assert_runs_like(model, net())
    with pytest.raises(UsageError, match="cannot be moved"):
        model.to("cpu")
    assert_runs_like(model.to(torch.float64), net().double())
    remove_hook_from_submodules(model)
    assert model.head.weight is model.embed.weight
    assert_runs_like(model.to("cpu"), net().double())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device_map": "atuo"}, "Did you mean auto"),
        ({"device_map": {"embed": "cpu", "block": "cpu"}}, "no device to blocks.0.gain.*Did you mean blocks"),
        ({"device_map": {"": 99}}, "Device 99 does not exist"),
        ({"device_map": {"": "dsik"}}, "'dsik' is no device"),
        ({"device_map": "auto", "max_memory": {"cpu": "lots"}}, "'lots' is no size"),
        ({"device_map": "auto", "max_memory": {"gpu": 1}}, "key 'gpu'"),
        ({"max_memory": {"cpu": 1}}, "no effect without a device_map"),
        ({"dtype": "half-ish"}, "no torch dtype"),
        ({"device_map": ON_DISK}, "Pass offload_folder"),
    ],
)
def test_bad_arguments_are_explained_and_change_nothing(tmp_path, arguments, message):
    model = net(1)
    with pytest.raises(SettingError, match=message):
        load_checkpoint_and_dispatch(model, save(net(), tmp_path, "legacy"), **arguments)
    assert_runs_like(model, net(1))


def test_only_a_long_load_shows_its_one_bar(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1000)
    load_checkpoint_and_dispatch(empty_net(), save(net(), tmp_path, shards=3), ON_DISK)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    load_checkpoint_and_dispatch(empty_net(), tmp_path, ON_DISK)
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert "Loading weights" in line
