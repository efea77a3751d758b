"""Settings of `ParallelismConfig`."""

from __future__ import annotations

from typing import Any

from paceline._internal.core.settings.parsers import boolean, choice, integer, text
from paceline._internal.core.settings.setting import Setting


def _names(value: Any) -> str:
    items = value if isinstance(value, (list, tuple)) else text(value).strip("[]").split(",")
    return ",".join(filter(None, (text(item).strip("'\"") for item in items)))


def _layout(name: str, parse: Any, default: Any, help: str, flag: bool = True) -> Setting[Any]:
    key = f"parallelism_config_{name}"
    return Setting(key, parse, default, help, "Parallelism", key.upper(), "parallelism_config", flag=flag)


USE_PARALLELISM_CONFIG = Setting(
    "use_parallelism_config",
    boolean,
    False,
    "Lay the processes out on a mesh. Giving any of its sizes implies this.",
    "Parallelism",
    env="ACCELERATE_USE_PARALLELISM_CONFIG",
    switch=True,
)
DP_REPLICATE_SIZE = _layout("dp_replicate_size", integer(1), 1, "Copies of the model, each with its own data.")
DP_SHARD_SIZE = _layout("dp_shard_size", integer(1), 1, "Processes that shard one copy, each with its own data.")
TP_SIZE = _layout("tp_size", integer(1), 1, "Processes that split each layer's matrices.")
CP_SIZE = _layout("cp_size", integer(1), 1, "Processes that split each sequence, with ring attention.")
CP_BACKEND = _layout("cp_backend", choice("torch"), "torch", "Only torch.")
CP_COMM_STRATEGY = _layout(
    "cp_comm_strategy", choice("allgather", "alltoall"), "allgather", "How keys travel: allgather or alltoall."
)
EP_SIZE = _layout("ep_size", integer(1), 1, "How many of the sharding processes share out the experts. It adds none.")
PP_SIZE = _layout("pp_size", integer(1), 1, "Processes that each hold some of the model's layers, as a pipeline.")
PP_SCHEDULE = _layout("pp_schedule", choice("1f1b", "interleaved"), "1f1b", "A pipeline's: 1f1b or interleaved.")
PP_NUM_MICROBATCHES = _layout("pp_num_microbatches", integer(1), None, "The parts of a batch. Default: 4 x pp_size.")
PP_STAGES_PER_RANK = _layout("pp_stages_per_rank", integer(1), None, "With the interleaved schedule. Default: 2.")
PP_SPLIT_POINTS = _layout("pp_split_points", _names, None, "The layers that begin the later stages, with commas.")
PP_SHARED_MODULES = _layout("pp_shared_modules", _names, None, "The modules that every stage holds, with commas.")
PP_RETURN_OUTPUTS = _layout("pp_return_outputs", boolean, False, "true to read the logits while a pipeline trains.")
SP_SIZE = _layout("sp_size", integer(1), 1, "Processes that split each sequence, with DeepSpeed's Ulysses.")
SP_BACKEND = _layout("sp_backend", choice("deepspeed"), "deepspeed", "Only deepspeed.")
SP_SEQ_LENGTH = _layout("sp_seq_length", integer(1), None, "The length of every sequence, if they have one length.")
SP_SEQ_LENGTH_IS_VARIABLE = _layout("sp_seq_length_is_variable", boolean, True, "false if they have one length.")
SP_ATTN_IMPLEMENTATION = _layout("sp_attn_implementation", text, None, "Default: the model's own, such as sdpa.")
SP_ALLOW_RECURRENT_LAYERS = _layout(
    "sp_allow_recurrent_layers", boolean, False, "The model's recurrent layers pass their state on.", flag=False
)
SP_DISABLE_IN_EVAL = _layout("sp_disable_in_eval", boolean, True, "Evaluate on whole sequences.", flag=False)

SIZES = (DP_REPLICATE_SIZE, DP_SHARD_SIZE, TP_SIZE, CP_SIZE, SP_SIZE, EP_SIZE, PP_SIZE)
