"""Plans for several devices, the devices that a model would need, and launching what was planned."""

import json
import math

import peft  # noqa: F401 - loaded once, before the harness starts the cases
import pytest
import transformers

from paceline._internal.core.config_file import write_config
from paceline._internal.planning.layouts import Layout
from paceline._internal.planning.planner import Planner
from paceline._internal.planning.simulation import quietly, simulated_rank
from tests.support.harness import Cases, paceline
from tests.support.launching import script
from tests.support.planning import command, config_of, flags, job_of

pytestmark = pytest.mark.slow
cases = Cases(__file__, env={"HF_HUB_OFFLINE": "1"})
FP32 = "--cpu", "--mixed_precision", "no", "--reserve", "0"
TRAINING = """
    import sys, torch
    from paceline import Accelerator
    from tests.support.planning import by_tracker, transformers

    accelerator, size = Accelerator(), int(sys.argv[2])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(sys.argv[1]))
    loader = torch.utils.data.DataLoader(torch.randint(500, (8, 64)), size)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

    def step():
        for tokens in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(tokens, labels=tokens).loss)
                optimizer.step()
                optimizer.zero_grad()

    print(f"peak={by_tracker(model, optimizer, step)} ", flush=True)
"""


def answer_to(*arguments):
    code, out, error = command(*arguments, "--json")
    assert code == 0, error
    return json.loads(out)


@cases.recorded(on=[1])
def plan_for_two(folder):
    config_of("llama").save_pretrained(folder)
    return answer_to(folder, *flags(2, "6.5MB"), *FP32)


def layout_named(name):
    layouts = cases.results(plan_for_two, 1)[0]["layouts"]
    return next(each for each in layouts if each["name"] == name and not each["activation_checkpointing"])


def test_layouts_come_by_their_cost_and_then_by_their_peak():
    layouts = cases.results(plan_for_two, 1)[0]["layouts"]
    assert {each["name"] for each in layouts} == {"DDP", "DDP, shard_optimizer", "FSDP 2", "TP 2", "CP 2", "PP 2"}
    keys = [(0, round(each["cost"], 9)) if each["fits"] else (1, each["peak_bytes"]) for each in layouts]
    assert len(keys) == 12 and keys == sorted(keys) and {kind for kind, _ in keys} == {0, 1}


def test_the_bytes_are_those_of_the_textbook():
    size, sharded = 4 * cases.results(plan_for_two, 1)[0]["parameters"], layout_named("FSDP 2")
    assert layout_named("DDP")["communicated_bytes"] == pytest.approx(size, rel=0.01)
    assert layout_named("DDP, shard_optimizer")["communicated_bytes"] == pytest.approx(1.5 * size, rel=0.01)
    # Each batch gathers the blocks twice and the root once, and reduces all.
    root, count = 4 * 2 * 512 * 64, sharded["gradient_accumulation_steps"]
    assert sharded["sync_each_batch"] and count == 4
    assert sharded["communicated_bytes"] == pytest.approx(count * (3 * size - root) / 2, rel=0.01)


@pytest.mark.parametrize("name", ["FSDP 2", "PP 2"])
def test_the_config_file_launches_a_job_that_takes_what_was_planned(name, tmp_path):
    layout = layout_named(name)
    config_of("llama").save_pretrained(tmp_path)
    write_config(layout["config"], tmp_path / "plan.yaml")
    arguments = script(tmp_path, TRAINING), tmp_path, layout["loader_batch_size"]
    words = paceline("launch", "--config_file", tmp_path / "plan.yaml", *arguments, timeout=300).stdout.split()
    peaks = [int(each.removeprefix("peak=")) for each in words if each.startswith("peak=")]
    assert len(peaks) == 2 and max(peaks) == pytest.approx(layout["peak_bytes"], rel=0.1)


@cases.on(1)
def test_if_nothing_fits_it_names_the_least_devices_or_says_that_none_would_do(folder):
    config_of("gpt2", n_layer=4, n_embd=256, attn_pdrop=0.0).save_pretrained(folder)
    options = *FP32, "--devices_per_node", 4, "--json"
    code, out, error = command(folder, *flags(1, "26MB", 8), *options, "--output", folder / "plan.yaml")
    assert code == 1 and "is not written" in error and not (folder / "plan.yaml").exists()
    least = json.loads(out)["least_num_processes"]
    assert least > 2 and answer_to(folder, *flags(least, "26MB", 8), *options)["layouts"][0]["fits"]
    fewer = answer_to(folder, *flags(least - (4 if least > 4 else 1), "26MB", 8), *options)
    assert not fewer["layouts"][0]["fits"] and fewer["least_num_processes"] == least
    assert "no number of these devices would" in command(folder, *flags(1, "1MB", 8), *FP32)[1]


@cases.on(1)
def test_what_is_left_out_or_assumed_is_said(folder):
    config_of("vision").save_pretrained(folder)
    code, out, _ = command(folder, *flags(memory="80G", seq_len=4096), "--lora_rank", 4, "--quantization", "int8")
    assert code == 0 and "1 x 80.0 GB" in out and "Text alone does not reach" in out and "2,048 positions" in out
    assert "load_in_8bit=True" in out and "batch_size=8" in out
    assert "q_proj" in command(folder, *flags(), "--lora_rank", 4, "--lora_targets", "query")[2]
    transformers.BertConfig(num_hidden_layers=1).save_pretrained(folder)  # It names no architecture.
    answer = answer_to(folder, *flags(2, "80GiB", batch=2))
    assert answer["architecture"] == "BertForMaskedLM" and answer["usable_bytes"] == 72 * 2**30
    assert {"TP 2", "CP 2"} <= {each["name"] for each in answer["refused"]}
    assert "Raise --global_batch_size" in command(folder, *flags(2, batch=1))[2]
    assert "No model can be built from nobody/nothing" in command("nobody/nothing", *flags())[2]


@cases.on(1)
def test_shallow_models_tell_what_a_deep_one_takes(folder):
    """With a large vocabulary and short samples, the shallow ones peak at another moment than the deep one."""
    changes = {"num_hidden_layers": 24, "vocab_size": 8192}
    with quietly():
        job = job_of("llama", folder, changes=changes, seq_len=16, mixed_precision="bf16", cpu=False)
        planner = Planner(job)
        (stack,) = planner.stacks
        for layout in (Layout(dp_shard=2, activation_checkpointing=True), Layout(8, shard_optimizer=True)):
            peaks = []
            for planner.stacks in ([stack], []):
                with simulated_rank(job, layout.processes):
                    peaks.append(planner.simulation(layout).step(1, False, False).peak.sum())
            assert stack.depth == 3 and math.isclose(*peaks, rel_tol=0.02), (layout, peaks)
