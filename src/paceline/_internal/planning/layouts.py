"""The ways to spread a job over its devices, and which of them are worth trying."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from paceline._internal.planning.job import Job

# Below this many tokens on a rank, ring attention waits for its messages more than it computes.
_LEAST_TOKENS = 2048
# A pipeline wants at least so many micro-batches for each stage in one call, and gets at most twice as many.
_IN_A_CALL = 4
_NAMES = {"pp": "PP", "tp": "TP", "cp": "CP"}


@dataclass(frozen=True)
class Layout:
    """The sizes are those of `ParallelismConfig`."""

    dp_replicate: int = 1
    dp_shard: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1
    pp: int = 1
    shard_optimizer: bool = False
    activation_checkpointing: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        """Empty for DDP, which needs no `ParallelismConfig`."""
        sizes = {f"{axis}_size": getattr(self, axis) for axis in ("dp_replicate", "dp_shard", *_NAMES, "ep")}
        return sizes if self.processes > self.dp_replicate else {}

    @property
    def processes(self) -> int:
        return self.data_ranks * self.tp * self.cp * self.pp

    @property
    def data_ranks(self) -> int:
        return self.dp_replicate * self.dp_shard

    @property
    def uses_fsdp(self) -> bool:
        return self.dp_shard * self.cp > 1

    @property
    def name(self) -> str:
        if not self.sizes:
            return "One device" if self.processes == 1 else "DDP" + ", shard_optimizer" * self.shard_optimizer
        parts = [f"{name} {getattr(self, axis)}" for axis, name in _NAMES.items() if getattr(self, axis) > 1]
        shards = f"HSDP {self.dp_replicate} x {self.dp_shard}" if self.dp_replicate > 1 else f"FSDP {self.dp_shard}"
        return " x ".join(parts + [shards] * (self.data_ranks > 1)) + f", EP {self.ep}" * (self.ep > 1)

    def accumulation(self, job: Job, micro_batch: int) -> int:
        samples = micro_batch * self.micro_batches_per_call(job, micro_batch)
        return math.ceil(job.global_batch_size / (samples * self.data_ranks))

    def micro_batches_per_call(self, job: Job, micro_batch: int) -> int:
        counts = divisors(job.global_batch_size // (micro_batch * self.data_ranks)) if self.pp > 1 else [1]
        return max(each for each in counts if each <= 2 * _IN_A_CALL * self.pp)

    def micro_batch_sizes(self, job: Job) -> list[int]:
        """Those that divide the global batch, and that keep every rank busy if any size does."""
        share, rest = divmod(job.global_batch_size, self.data_ranks)
        most = share if self.pp == 1 else max(share // (_IN_A_CALL * self.pp), 1)
        return [size for size in divisors(job.global_batch_size if rest else share) if size <= most]


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def candidates(job: Job, experts: int = 1) -> list[Layout]:
    """Each with and without activation checkpointing. None leaves a rank without a sample."""
    layouts = [each for each in dict.fromkeys(_spreads(job, experts)) if each.data_ranks <= job.global_batch_size]
    return [dataclasses.replace(each, activation_checkpointing=on) for each in layouts for on in (False, True)]


def _spreads(job: Job, experts: int) -> Iterator[Layout]:
    count = job.num_processes
    node = math.gcd(count, job.devices_per_node) if count > job.devices_per_node else count
    yield Layout(dp_replicate=count)
    if count > 1:
        yield Layout(dp_replicate=count, shard_optimizer=True)
    if job.quantization:  # Paceline shards no quantised weights.
        return
    # Within a node, and within eight of them. One node is halved.
    for shards in (count, node, 8 * node) if count > node else (count, count // 2):
        if shards > 1 and count % shards == 0:
            yield Layout(dp_replicate=count // shards, dp_shard=shards)
    for ranks in (node // 2 or 1, node, count):
        yield Layout(dp_shard=count, ep=math.gcd(ranks, count, experts))
    for tp in divisors(node):
        rings = [cp for cp in divisors(count // tp) if cp == 1 or job.seq_len % (2 * cp) == 0]
        rings = [cp for cp in rings if count // (tp * cp) <= job.global_batch_size]
        # The least that gives each rank a sample. Longer rings alone, and beside the widest tensor parallelism.
        longer = [cp for cp in rings if job.seq_len // cp >= _LEAST_TOKENS or cp == 2] if tp in (1, node) else []
        for cp in rings[:1] + longer:
            yield Layout(dp_shard=count // (tp * cp), tp=tp, cp=cp, ep=math.gcd(count // tp, node, experts))
    nodes = count // node
    for pp in {math.gcd(each, nodes if nodes > 1 else count) for each in (4, 16)} - {1}:
        for tp in (1, node) if nodes > 1 else (1,):
            layout = Layout(dp_shard=count // (pp * tp), tp=tp, ep=math.gcd(count // (pp * tp), node, experts), pp=pp)
            if job.global_batch_size % layout.data_ranks == 0 and layout.micro_batches_per_call(job, 1) >= pp:
                yield layout
