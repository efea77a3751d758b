"""The comparisons."""

from dataclasses import dataclass, field

from benchmarks.suite.sides import Command, Job


@dataclass
class Work:
    """Attributes:
    sides: By label. The first is the baseline, and the second is what is judged against it.
    goal: How many times as fast as the first side the second should be.
    function: Where the work is, in `works`.
    units: The steps, batches or tokens in a turn. Times are given for one.
    """

    name: str
    title: str
    sides: dict
    goal: float | None
    rounds: int
    function: str = ""
    options: dict = field(default_factory=dict)
    processes: int = 1
    units: int = 1
    warm_up: int = 1


def peers(*without):
    libraries = {"Accelerate": "accelerate", "Paceline": "paceline", "Fabric": "fabric", "PyTorch": "torch"}
    return {label: Job(library) for label, library in libraries.items() if label not in without}


def encoder(name, title, sides, goal, rounds, sequences=4, tokens=32, function="training.encoder_step"):
    options = {"sequences": sequences, "tokens": tokens}
    return Work(name, title, sides, goal, rounds, function, options, processes=2, warm_up=5)


def mlp(name, title, sides, goal):
    return Work(name, title, sides, goal, 100, "training.mlp_steps", {"steps": 200}, units=200)


def with_and_without(label, **options):
    return {"Default": Job("paceline"), label: Job("paceline", options)}


def catalogue(processes, on_cpu):
    """The works that mean something here. `processes` is how many those for two can have."""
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
    sharded = with_and_without("shard_optimizer", shard_optimizer=True)
    sharded["ZeroRedundancyOptimizer"] = Job("torch", {"shard_optimizer": True})
    allocators = ("system", "huge_pages", "keep_freed")
    memory = {name: Job("paceline", flags=(f"--cpu_allocator={name}",)) for name in allocators}
    exact_encoder = with_and_without("global_batch_size", global_batch_size=4 * processes)
    exact_mlp = with_and_without("global_batch_size", global_batch_size=16)
    works = [
        encoder("step", "DistilBERT step, 4 x 32 tokens", peers(), 1.7, 20),
        encoder("long_step", "DistilBERT step, 8 x 64 tokens", peers(), 1.3, 30, sequences=8, tokens=64),
        mlp("mlp", "Tiny MLP step", peers(), 1.6),
        Work(
            "offload",
            "GPT-2 token, blocks on disk",
            peers("Fabric"),
            2.2,
            15,
            "inference.offloaded_tokens",
            {"tokens": 8},
            units=8,
        ),
        Work("save", "Stall of saving 800 MB", peers(), 3, 7, "saving.stall", {"megabytes": 800}),
        Work("launch", "Launch of a one-line script", launches, 2, 7),
        Work("help", "--help", helps, 15, 5),
        encoder("trainer", "Trainer step", peers("Fabric", "PyTorch"), 1, 20, function="training.trainer_step"),
        Work(
            "evaluation",
            "Evaluation batch",
            peers(),
            1,
            30,
            "training.evaluation",
            {"batches": 100},
            processes=2,
            units=100,
        ),
        encoder("exact_step", "DistilBERT step, 4 x 32 tokens", exact_encoder, 0.97, 40),
        mlp("exact_mlp", "Tiny MLP step", exact_mlp, 0.97),
    ]
    if processes > 1:
        works.append(encoder("shard_optimizer", "DistilBERT step, 4 x 32 tokens", sharded, None, 20))
    if on_cpu:
        works.append(encoder("allocator", "DistilBERT step, 4 x 32 tokens", memory, None, 20))
        works.append(Work("ragged", "DistilGPT2 step, 32 to 256 tokens", memory, None, 20, "training.ragged_step"))
    return works
