"""Each config file trains a model on four processes, with the settings that the launcher makes of it."""

import os
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import paceline
from paceline._internal.launch import hardware
from tests.integration.examples.support import EXAMPLES, on_main, run_script, write_language_model, write_reviews
from tests.support.harness import Cases, run
from tests.support.launching import plan

pytestmark = [pytest.mark.usefixtures("own_home"), pytest.mark.slow]
cases = Cases(__file__, env={"TQDM_DISABLE": "1"}, timeout=600)
CONFIGS = EXAMPLES / "configs"
# The strategy, the precision and the sizes of the mesh.
EXPECTED = {
    "cpu": ("MULTI_CPU", "no", {}),
    "multi_gpu": ("MULTI_CPU", "bf16", {}),
    "multi_machine": ("MULTI_CPU", "bf16", {}),
    "fp8": ("MULTI_CPU", "fp8", {}),
    "fsdp": ("FSDP", "bf16", {}),
    "hsdp": ("FSDP", "bf16", {"dp_replicate": 2, "dp_shard": 2}),
    "tensor_parallel": ("FSDP", "bf16", {"dp_shard": 2, "tp": 2}),
    "context_parallel": ("FSDP", "bf16", {"dp_shard": 2, "cp": 2}),
    "deepspeed_zero2": ("DEEPSPEED", "bf16", {}),
    "deepspeed_zero3": ("DEEPSPEED", "bf16", {}),
}
# DeepSpeed keeps the weights themselves in bf16.
TOLERANCES = {"fp8": 0.6, "deepspeed_zero2": 0.4, "deepspeed_zero3": 0.4}
MACHINE_0 = ("--main_process_ip", "127.0.0.1", "--machine_rank", 0)


def job_of(name, *flags):
    return plan("--config_file", CONFIGS / f"{name}.yaml", *flags, *MACHINE_0 * (name == "multi_machine"), __file__)


def classify_texts(folder, name):
    options = ["--epochs", 1, "--batch_size", 8, "--learning_rate", 1e-3, "--output", folder / name]
    run_script(
        EXAMPLES / "text_classification.py", "--model", folder / "llama", "--csv", folder / "reviews.csv", *options
    )


def predict_tokens(folder, name):
    """Context parallelism needs a causal model, and a loop that is written for it."""
    accelerator = paceline.Accelerator(global_batch_size=8)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    sequences = torch.randint(1, 32, (24, 17), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(sequences, 2))
    for tokens in loader:
        buffers = [tokens[:, :-1].clone(), tokens[:, 1:].clone(), torch.arange(16).repeat(2, 1)]
        with accelerator.accumulate(model), accelerator.maybe_context_parallel(buffers, [1, 1, 1]):
            logits = model(buffers[0], position_ids=buffers[2], use_cache=False).logits
            accelerator.backward(torch.nn.functional.cross_entropy(logits.transpose(1, 2), buffers[1]))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_model(model, folder / name)


def train(folder, name, task):
    """What kind of Accelerator the file gave, and how far training moved the weights of the model's blocks."""
    made = []

    def remember(*arguments, real=paceline.Accelerator, **options):
        made.append(real(*arguments, **options))
        return made[-1]

    environment = job_of(name, "--cpu", "--num_processes", 4).environment
    with mock.patch.dict(os.environ, environment), mock.patch.object(paceline, "Accelerator", remember):
        task(folder, name)
    (accelerator,) = made
    accelerator.wait_for_everyone()
    mesh = accelerator.torch_device_mesh if accelerator.parallelism_config else None
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh else {}
    before, after = (load_file(folder / each / "model.safetensors") for each in ("llama", name))
    change = torch.cat([(after[key].float() - before[key]).flatten() for key in before if "_proj" in key])
    return (accelerator.distributed_type.value, accelerator.mixed_precision, sizes), change


@cases.recorded
def trained(folder):
    on_main(write_language_model, folder / "llama", "llama")
    on_main(write_reviews, folder / "reviews.csv")
    results = {"plain predict_tokens": train(folder, "cpu", predict_tokens)}
    for name in EXPECTED:
        results[name] = train(folder, name, predict_tokens if name == "context_parallel" else classify_texts)
    return results


def test_every_file_is_tested():
    assert {path.stem for path in CONFIGS.glob("*.yaml")} == set(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_gives_its_strategy_and_trains_as_plain_ddp_does(name):
    results = cases.results(trained, 4)[0]
    kind, change = results[name]
    _, expected = results["plain predict_tokens" if name == "context_parallel" else "cpu"]
    assert kind == EXPECTED[name]
    # Adam turns rounding in a gradient near zero into a whole step, so the changes are compared as a whole.
    assert (change - expected).norm() < TOLERANCES.get(name, 0.2) * expected.norm()


@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_needs_no_flags_on_a_machine_with_four_gpus(name, monkeypatch):
    monkeypatch.setattr(hardware, "find_accelerators", lambda: ("cuda", 4))  # A double: the tests run without GPUs.
    job = job_of(name)
    assert job.processes == (2 if name == "cpu" else 4) and not job.notes


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (75, True)])
def test_the_slurm_script_requeues_only_a_job_that_saved_on_a_signal(tmp_path, status, requeued):
    """With stand-ins for Slurm's commands. `make test-cluster` submits it to the real one."""
    for program, code in (("srun", status), ("scontrol", 0)):
        (tmp_path / program).write_text(f'#!/bin/sh\nprintf "%s|" {program} "$@"\nexit {code}\n')
        (tmp_path / program).chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "8"}
    result = run("bash", CONFIGS / "slurm.sbatch", "my train.py", "--epochs", 3, env=env, check=False)
    launch = "srun|--cpus-per-task=8|paceline|launch|my train.py|--epochs|3|"
    assert (result.returncode, result.stdout) == (status, launch + "scontrol|requeue|7|" * requeued)
