"""What `compile` asks of torch's private interfaces."""

import tempfile

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from paceline._internal.core.torch_private import compiler


def test_the_state_of_autograd():
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(compiler.is_in_backward()))
    leaf.exp().backward()
    assert seen == [True] and not compiler.is_in_backward()
    with torch.autograd.graph.save_on_cpu(), FlopCounterMode(display=False):
        assert compiler.has_saved_tensor_hooks() and compiler.has_dispatch_mode()
    assert not compiler.has_saved_tensor_hooks() and not compiler.has_dispatch_mode()


def test_global_hooks():
    tables = compiler.global_hook_tables()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert any(tables)
    assert not any(tables)


def test_a_module_that_is_compiled_in_place():
    module = nn.Linear(1, 1)
    assert not compiler.is_compiled_in_place(module)
    module.compile(backend="eager")
    assert compiler.is_compiled_in_place(module)


def test_the_settings_and_the_cache_folder():
    with compiler.tracing_settings()():
        assert torch._dynamo.config.recompile_limit > 24
    assert torch._dynamo.config.recompile_limit == 8
    assert compiler.temporary_cache_folder().startswith(tempfile.gettempdir())
