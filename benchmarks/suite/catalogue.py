"""The benchmarks, by name."""

import importlib.util
from dataclasses import dataclass, field, replace

from benchmarks.suite.sides import Command, Job


@dataclass
class Benchmark:
    """Attributes:
    sides: By label. Speedups are relative to the first.
    function: The module and the function in `workloads`, and `options` are its arguments.
    units: The steps, batches or tokens in a turn. Times are given for one.
    tolerance: How far the sides' results may differ.
    gigabytes: About how much GPU memory one side needs.
    target: A side, and the most of that side's time that Paceline should take on a GPU.
    """

    title: str
    sides: dict
    rounds: int
    function: str = ""
    options: dict = field(default_factory=dict)
    ranks: int = 1
    units: int = 1
    warm_up: int = 1
    tolerance: float = 2e-3
    gigabytes: float = 3
    target: tuple | None = None


def against(benchmark, checkout):
    """Two processes of one checkout differ a little too, so the other one runs twice to show by how much."""
    ours = next(side for side in reversed(benchmark.sides.values()) if side.library == "paceline")
    theirs = replace(ours, checkout=checkout)
    return replace(benchmark, sides={"Other checkout": theirs, "This tree": ours, "Other, again": theirs}, target=None)


def for_cpus(ranks, on_cpu):
    """These are sized for two cores, and some download a model. `ranks` is how many those for two ranks can have."""
    accelerator = "from accelerate import Accelerator; Accelerator().print('ready')"
    fabric = "from lightning_fabric import Fabric; Fabric().print('ready')"
    launches = {
        "Accelerate": Command("accelerate launch --num_processes=1", "ready", accelerator),
        "Paceline": Command("paceline launch --num_processes=1", "ready", accelerator),
        "Fabric": Command("fabric run", "ready", fabric),
        "PyTorch": Command("python", "ready", "import torch; print('ready')"),
    }
    helps = {
        "Accelerate": Command("accelerate --help", "launch"),
        "Paceline": Command("paceline --help", "launch"),
        "Fabric": Command("fabric --help", "run"),
        "PyTorch": Command("torchrun --help", "nnodes"),
    }
    token = "GPT-2 token, blocks on disk"
    trainer = replace(_encoder(_peers("Fabric", "PyTorch"), 20), title="Trainer step", function="training.trainer_step")
    benchmarks = {
        "step": _encoder(_peers(), 20),
        "long_step": _encoder(_peers(), 30, sequences=8, tokens=64),
        "mlp": _mlp(_peers()),
        "offload": Benchmark(token, _peers("Fabric"), 15, "inference.offloaded_tokens", {"tokens": 8}, units=8),
        "save": Benchmark("Stall of saving 800 MB", _peers(), 7, "saving.stall", {"megabytes": 800}),
        "launch": Benchmark("Launch of a one-line script", launches, 7),
        "help": Benchmark("--help", helps, 5),
        "trainer": trainer,
        "evaluation": Benchmark(
            "Evaluation batch", _peers(), 30, "training.evaluation", {"batches": 100}, 2, units=100
        ),
        "global_batch_step": _encoder(_with_and_without(global_batch_size=4 * ranks), 40),
        "global_batch_mlp": _mlp(_with_and_without(global_batch_size=16)),
    }
    if ranks > 1:
        by_hand = {"ZeroRedundancyOptimizer": Job("torch", {"shard_optimizer": True})}
        benchmarks["shard_optimizer"] = _encoder(_with_and_without(shard_optimizer=True) | by_hand, 20)
    if on_cpu:
        optimized = {"Accelerate": Job("accelerate"), "Paceline": Job("paceline", flags=("--optimize",))}
        # The trials come in the first step, and compiled code runs from the second.
        title, function = "Small Llama with 128,256 classes, 2 x 1,024 tokens, optimize", "language.wide_vocabulary"
        benchmarks["optimize_memory"] = Benchmark(title, optimized, 3, function, warm_up=2)
        title = "SmolLM2-135M with LoRA, 2 x 512 tokens, optimize"
        benchmarks["optimize_lora"] = Benchmark(title, optimized, 7, "language.lora_step", warm_up=2)
        allocators = ("system", "huge_pages", "keep_freed")
        memory = {name: Job("paceline", flags=(f"--cpu_allocator={name}",)) for name in allocators}
        benchmarks["allocator"] = _encoder(memory, 20)
        benchmarks["ragged"] = Benchmark("DistilGPT2 step, 32 to 256 tokens", memory, 20, "training.ragged_step")
    return benchmarks


def for_gpus(small, compiled):
    """These use one GPU, and random weights. The quick ones that have a target come first, in case time runs out."""

    def step(title, model, batch_size, length, steps, gigabytes):
        sides = _peers("Fabric") | ({"PyTorch, compiled": Job("torch", {"compiled": True})} if compiled else {})
        steps, shape = (1, (2, 32)) if small else (steps, (batch_size, length))
        options = {"name": model, "shape": shape, "steps": steps, "small": small}
        sizes = {"units": steps, "warm_up": 2, "gigabytes": gigabytes}
        return Benchmark(title, sides, 7, "mixed_precision.training_steps", options, tolerance=0.1, **sizes)

    def optimized(name, target):
        """`target` is the most of Accelerate's time that the step should take."""
        sides = {"Accelerate": Job("accelerate"), "Paceline": Job("paceline", flags=("--optimize",))}
        if name == "llama" and not small and importlib.util.find_spec("liger_kernel"):
            sides["Accelerate, Liger"] = Job("accelerate", {"liger": True})
        plain = benchmarks[name]
        return replace(plain, title=f"{plain.title}, optimize", sides=sides, target=("Accelerate", target))

    def blocks(title, function, limit, **others):
        sides = _peers("Fabric", "PyTorch") | {limit: Job("torch")}
        return Benchmark(title, sides, 5, f"llama_blocks.{function}", {"small": small}, gigabytes=7, **others)

    token, save = "Token of twelve 8B-Llama blocks, offloaded", {"megabytes": 50 if small else 3000}
    benchmarks = {
        "blocks_token": blocks(token, "offloaded_tokens", "Bare copy", units=4, target=("Bare copy", 1.2)),
        "large_save": Benchmark(
            "Stall of saving 3 GB", _peers("Fabric"), 3, "saving.stall", save, gigabytes=8, target=("Accelerate", 0.1)
        ),
        "blocks_load": blocks("Loading twelve 8B-Llama blocks", "loading", "PyTorch"),
        "bert": step("BERT-base step, 32 x 128 tokens", "bert", 32, 128, steps=10, gigabytes=6),
        "resnet": step("ResNet-50 step, 64 images", "resnet", 64, 224, steps=10, gigabytes=7),
        "lora": step("1B Llama step with LoRA, 2 x 512 tokens", "lora", 2, 512, steps=5, gigabytes=9),
        "llama": step("1B Llama step, 4 x 2,048 tokens", "llama", 4, 2048, steps=3, gigabytes=60),
    }
    targets = {"bert": 0.5, "lora": 0.5, "llama": 0.667}
    benchmarks |= {f"{name}_optimize": optimized(name, target) for name, target in targets.items()}
    if small:
        shrunk = {"rounds": 2, "warm_up": 1, "gigabytes": 1, "target": None}
        return {name: replace(each, title=f"{each.title} (shrunk)", **shrunk) for name, each in benchmarks.items()}
    return benchmarks


def _peers(*without):
    libraries = {"Accelerate": "accelerate", "Paceline": "paceline", "Fabric": "fabric", "PyTorch": "torch"}
    return {label: Job(library) for label, library in libraries.items() if label not in without}


def _with_and_without(**option):
    return {"Default": Job("paceline"), next(iter(option)): Job("paceline", option)}


def _encoder(sides, rounds, sequences=4, tokens=32):
    title, options = f"DistilBERT step, {sequences} x {tokens} tokens", {"sequences": sequences, "tokens": tokens}
    return Benchmark(title, sides, rounds, "training.encoder_step", options, ranks=2, warm_up=5)


def _mlp(sides):
    return Benchmark("Tiny MLP step", sides, 100, "training.mlp_steps", {"steps": 200}, units=200)
