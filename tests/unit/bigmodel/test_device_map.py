import random
from collections import Counter

import accelerate.utils
import pytest
import torch
from torch import nn

from paceline import SettingError, dispatch_model, infer_auto_device_map, load_checkpoint_and_dispatch
from paceline._internal.core.resources import available_ram, total_ram
from paceline.utils import (
    CustomDtype,
    calculate_maximum_sizes,
    check_device_map,
    clean_device_map,
    compute_module_sizes,
    convert_file_size_to_int,
    get_balanced_memory,
    get_max_memory,
)
from tests.support.big_models import assert_runs_like, empty_net, net, save


class Node(nn.Module):
    def forward(self, x):
        for tensor in [*self._parameters.values(), *self._buffers.values()]:
            x = (x + tensor.sum()).sin()
        for child in self._modules.values():
            x = child(x)
        return x


class Whole(Node):
    pass


def random_tree(rng):
    parameters, leaves = [], []

    def grow(depth):
        if leaves and rng.random() < 0.05:
            return rng.choice(leaves)
        node = rng.choice([Node, Node, Whole] if depth else [Node])()
        for index in range(rng.choice([0, 1, 1, 2])):
            tied = parameters and rng.random() < 0.15
            parameters.append(rng.choice(parameters) if tied else nn.Parameter(torch.rand(rng.randint(1, 60))))
            node.register_parameter(f"p{index}", parameters[-1])
        if rng.random() < 0.3:
            node.register_buffer("b", torch.rand(rng.randint(1, 20)), persistent=rng.random() < 0.7)
        for index in range(rng.randint(0 if depth else 2, 3) if depth < 3 else 0):
            node.add_module("1" * (index + 1), grow(depth + 1))  # Each name begins with the one before it.
        if not node._modules:
            leaves.append(node)
        return node

    return grow(0)


def home_of(device_map, name):
    (home,) = [device for key, device in device_map.items() if not key or f"{name}.".startswith(f"{key}.")]
    return home


def layers_in(module, prefix=""):
    """The names and tensors of each piece that must stay together."""
    whole = isinstance(module, Whole)
    options = {"prefix": prefix[:-1], "recurse": whole, "remove_duplicate": False}
    yield [*module.named_parameters(**options), *module.named_buffers(**options)]
    for name, child in () if whole else module._modules.items():
        yield from layers_in(child, f"{prefix}{name}.")


def memory_needed(model, device_map, offload_buffers):
    """Worked out from the map alone, as dispatch_model would carry it out."""
    main = next((device for device in device_map.values() if device not in ("cpu", "disk")), "cpu")
    saved = model.state_dict().keys()
    resident, homes, largest = {}, {}, Counter()
    for layer in layers_in(model):
        assert len({home_of(device_map, name) for name, _ in layer}) <= 1
        travelling = {}
        for name, tensor in layer:
            home = home_of(device_map, name)
            assert homes.setdefault(tensor, home) == home
            if home in ("cpu", "disk") and home != main:
                if isinstance(tensor, nn.Parameter) or (offload_buffers and name in saved):
                    travelling[tensor] = tensor.nbytes
                else:
                    home = main
            resident[tensor] = home
        for device in {main, "cpu"} if travelling and homes[next(iter(travelling))] == "disk" else {main}:
            largest[device] = max(largest[device], sum(travelling.values()))
    needed = Counter()
    for tensor, home in resident.items():
        needed[home] += tensor.nbytes
    holders = {device for device in device_map.values() if device != "disk"}
    return {device: needed[device] + largest[device] for device in holders if needed[device]}


@pytest.mark.parametrize("seed", range(8))
def test_every_inferred_map_covers_the_model_and_fits(seed):
    rng, kinds = random.Random(seed), Counter()
    for _ in range(100):
        model = random_tree(rng)
        total, gpus = compute_module_sizes(model)[""], rng.randint(0, 4)
        budget = {device: rng.randint(0, 2 * total // (gpus + 1)) for device in [*range(gpus), "cpu"]}
        options = {name: rng.random() < 0.5 for name in ("offload_buffers", "fallback_allocation", "clean_result")}
        tightened = budget
        if rng.random() < 0.5:
            tightened = get_balanced_memory(model, budget, ["Whole"], low_zero=rng.random() < 0.5)
        device_map = infer_auto_device_map(model, tightened, ["Whole"], **options)
        check_device_map(model, device_map)
        for device, size in memory_needed(model, device_map, options["offload_buffers"]).items():
            assert size <= budget[device], (device, budget, device_map)
        if not {"cpu", "disk"} & set(infer_auto_device_map(model, budget, ["Whole"]).values()):
            assert not {"cpu", "disk"} & set(device_map.values())
        kinds.update(set(device_map.values()))
    assert all(kinds[device] for device in (0, 1, 2, "cpu", "disk"))


def test_every_inferred_map_dispatches(tmp_path):
    rng = random.Random(0)
    for _ in range(30):
        model, offload_buffers = random_tree(rng), rng.random() < 0.5
        expected, budget = model(torch.zeros(())), {"cpu": rng.randint(0, compute_module_sizes(model)[""])}
        device_map = infer_auto_device_map(model, budget, ["Whole"], offload_buffers=offload_buffers)
        dispatch_model(model, device_map, offload_dir=tmp_path, offload_buffers=offload_buffers)
        torch.testing.assert_close(model(torch.zeros(())), expected)


def test_a_range_of_budgets_loads_and_runs(tmp_path):
    save(net(), tmp_path)
    for budget in range(0, 4650, 150):
        assert_runs_like(load_checkpoint_and_dispatch(empty_net(), tmp_path, "auto", {"cpu": budget}), net())


def stack(count):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))  # 80 bytes each.


def layers_per_device(model, budget, **options):
    return Counter(infer_auto_device_map(model, budget, clean_result=False, **options).values())


def test_devices_fill_in_order_and_keep_room_for_one_layer():
    assert infer_auto_device_map(stack(8), {0: 640}) == {"": 0}
    assert layers_per_device(stack(8), {"cpu": 240, 1: 160, 0: 240}) == {0: 2, 1: 2, "cpu": 2, "disk": 2}
    assert layers_per_device(stack(8), {0: 100, 1: 240, "cpu": 999}) == {1: 2, "cpu": 6}
    assert layers_per_device(stack(8), {0: 320}, dtype=torch.float16) == {0: 8}
    assert layers_per_device(stack(2).half(), {0: 80, 1: 80}, dtype=torch.float32) == {0: 1, 1: 1}
    with pytest.raises(SettingError, match="left for the disk"):
        infer_auto_device_map(stack(8), {"cpu": 240, "disk": 100})


def test_balancing():
    budget = dict.fromkeys(range(4), 400)
    assert layers_per_device(stack(12), get_balanced_memory(stack(12), budget)) == {0: 3, 1: 3, 2: 3, 3: 3}
    assert layers_per_device(stack(12), get_balanced_memory(stack(12), budget, low_zero=True)) == {1: 4, 2: 4, 3: 4}
    assert layers_per_device(stack(17), get_balanced_memory(stack(17), budget, low_zero=True))[0] == 2


def test_fallback_gives_a_small_gpu_the_later_layers(capsys):
    model = nn.Sequential(nn.Linear(20, 20), nn.Linear(4, 4))
    assert infer_auto_device_map(model, {0: 100, 1: 9999}) == {"": 1}
    assert infer_auto_device_map(model, {0: 100, 1: 9999}, fallback_allocation=True, verbose=True) == {"1": 0, "0": 1}
    assert "1: 80 bytes on 0" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [None, torch.float16, "bfloat16", torch.int8])
def test_sizes_are_accelerates(dtype):
    model, special = nn.Sequential(net(), nn.BatchNorm1d(2)), {"0.embed.weight": torch.float64}
    for buffers_only in (False, True):
        expected = accelerate.utils.compute_module_sizes(model, dtype, special, buffers_only)
        assert compute_module_sizes(model, dtype, special, buffers_only) == expected
    assert calculate_maximum_sizes(model) == accelerate.utils.calculate_maximum_sizes(model)
    assert compute_module_sizes(stack(1), CustomDtype.INT4)[""] == 10


def test_sizes_in_text():
    for text in ("1GB", "1Gb", "1GiB", "1.5kb", "10KB", "1mib", "0GB", 7):
        assert convert_file_size_to_int(text) == accelerate.utils.convert_file_size_to_int(text)
    assert convert_file_size_to_int("1.5 TB") == 15 * 10**11
    for bad in ("5", "-1GB", -1, None, True, float("nan")):
        with pytest.raises(ValueError, match="no size"):
            convert_file_size_to_int(bad)
    assert list(get_max_memory({"disk": 3, "cpu": "1KB", 1: 5, 0: 4.5}).items()) == [
        (0, 4),
        (1, 5),
        ("cpu", 1000),
        ("disk", 3),
    ]


def test_cleaning_a_map_changes_no_tensors_device():
    assert clean_device_map({"a.x": 0, "a.y": 0, "ab.x": 0, "ab.y": 1}) == {"a": 0, "ab.x": 0, "ab.y": 1}
    assert clean_device_map({"a.x": 0, "a.y": 0, "b.x": 0}, "a") == {"a": 0, "b.x": 0}
    assert clean_device_map({"": 0, "a.x": 1}) == {"": 0, "a.x": 1}


@pytest.mark.parametrize(
    ("membership", "mount", "names", "unlimited"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "5:cpu,cpuacct:/\n4:memory:/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            2**63 - 4096,
        ),
    ],
)
@pytest.mark.parametrize("limited", ["", "job", "job/step"])
def test_the_budget_respects_cgroup_limits(tmp_path, membership, mount, names, unlimited, limited):
    """On a copy of the kernel's files, since making a cgroup needs root."""
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership + "\n")
    for group in ("", "job", "job/step"):
        folder = tmp_path / "sys/fs/cgroup" / mount / group
        folder.mkdir(parents=True)
        (folder / names[0]).write_text(f"{5000 if group == limited else unlimited}\n")
        (folder / names[1]).write_text("2000\n")
        (folder / "memory.stat").write_text(f"anon 1500\n{names[2]} 500\n")
    assert (available_ram(tmp_path), total_ram(tmp_path)) == (3500, 5000)
    assert available_ram(tmp_path / "nowhere") > 10**6
