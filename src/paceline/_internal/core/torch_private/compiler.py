"""The compiler's backends, settings and cache folder. Importing the compiler is slow, so each function does it late."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

# Where a torch lacks one of these, it compiles as if the setting had its default.
_AUTOGRAD_SETTINGS = {
    "force_non_lazy_backward_lowering": True,  # A failure then comes in the forward pass, which can still fall back.
    "backward_pass_autocast": "off",
}


def compile_graph(backend: str, graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    """Compile a traced graph and its backward pass. Only inductor takes the options."""
    from torch._dynamo import lookup_backend
    from torch._functorch import config

    config.donated_buffer = False  # It forbids `retain_graph`. Backward passes read it too, so it has to stay off.
    compiler: Callable[..., Any] = lookup_backend(backend)
    with config.patch({name: value for name, value in _AUTOGRAD_SETTINGS.items() if hasattr(config, name)}):
        return compiler(graph, inputs, **({"config_patches": options} if backend == "inductor" else {}))


def tracing_settings() -> Callable[[], AbstractContextManager[Any]]:
    """Gives blocks in which tracing makes one graph for all sizes, and leaves counting the graphs to the caller."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shape_config

    settings = {
        "recompile_limit": config.accumulated_recompile_limit,
        "optimize_ddp": False,  # Inside DDP it would split a graph that was checked whole.
        "skip_nnmodule_hook_guards": False,
        "specialize_float": True,
        "suppress_errors": False,
    }

    def block() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(config.patch(settings))
        # Or sizes that happen to be equal in the first batch would have to stay so.
        stack.enter_context(shape_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        return stack

    return block


def temporary_cache_folder() -> str:
    """Inductor's default. Merely importing the compiler writes it into `TORCHINDUCTOR_CACHE_DIR`."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Whether its method `compile` has been called."""
    return module._compiled_call_impl is not None


def global_hook_tables() -> list[dict[int, Any]]:
    """The live tables of the hooks that run around every module."""
    names = "forward_pre", "forward", "backward_pre", "backward"
    return [getattr(torch.nn.modules.module, f"_global_{name}_hooks") for name in names]


def is_in_backward() -> bool:
    """A forward pass that runs there is a recomputation."""
    return torch._C._current_graph_task_id() != -1


def has_saved_tensor_hooks() -> bool:
    """Activation checkpointing and offloading set them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def has_dispatch_mode() -> bool:
    """Such a mode, as a counter of operations is, must see each operation."""
    return torch._C._len_torch_dispatch_stack() > 0
