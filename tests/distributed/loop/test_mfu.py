"""The FLOPs behind the MFU, against torch's counter on the plain model."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from paceline import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from paceline._internal.core.torch_private.compiler import has_dispatch_mode
from paceline._internal.core.torch_private.flops import FlopWatch, has_compiled_code
from tests.support import sharding
from tests.support.harness import Cases
from tests.support.llama import llama
from tests.support.toys import mlp, weights_of

cases = Cases(__file__)
PEAK = 1e9


def texts(lengths):
    generator = torch.Generator().manual_seed(0)
    ids = [torch.randint(32, (2, length), generator=generator) for length in lengths]
    return [{"input_ids": each, "labels": each} for each in ids]


def lm_loss(model, batch):
    return model(**batch).loss


def plain_flops(model, batches, loss_of=lm_loss):
    """torch's counter sees attention on the CPU only in its math kernel."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for batch in batches:
            loss_of(model, batch).backward()
    model.zero_grad()
    return counter.get_total_flops()


def measured_flops(model, batches, loss_of=lm_loss, optimizer=torch.optim.AdamW, peak_flops=PEAK, **options):
    accelerator = Accelerator(peak_flops=peak_flops, **options)
    loader = DataLoader(batches, 1, collate_fn=lambda samples: samples[0])
    model, optimizer, loader = accelerator.prepare(model, optimizer(model.parameters()), loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    assert not has_dispatch_mode()
    figures = accelerator.throughput()
    seconds = figures["step_seconds"] * accelerator.steps_per_epoch(loader)
    measured_flops.tokens = (figures["tokens_per_second"] or 0) * seconds
    return figures["mfu"] and figures["mfu"] * PEAK * accelerator.num_processes * seconds


@contextlib.contextmanager
def counted_steps():
    with mock.patch.object(FlopWatch, "start", autospec=True, side_effect=FlopWatch.start) as start:
        yield start


@cases.on(1)
def test_one_shape_is_counted_once_and_many_shapes_a_few_times():
    for lengths, accumulation, counts in (([8] * 4, 1, 1), (range(4, 20), 1, 5), (range(4, 32), 2, 5)):
        with counted_steps() as start:
            flops = measured_flops(llama(1), texts(lengths), gradient_accumulation_steps=accumulation)
        assert flops == pytest.approx(plain_flops(llama(1), texts(lengths)), rel=1e-3)
        assert start.call_count == counts


@cases.on(1)
def test_counting_changes_neither_the_weights_nor_the_random_state():
    results = []
    for peak_flops in (None, PEAK):
        model = llama(1)
        model.model.layers[0].self_attn.attention_dropout = 0.3
        with counted_steps() as start:
            measured_flops(model.train(), texts(range(4, 9)), peak_flops=peak_flops)
        assert start.called == bool(peak_flops)
        results.append((weights_of(model), torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@cases.on(1)
def test_counting_keeps_conjugates_inside_kernels():
    matrix = torch.randn(4, 4, dtype=torch.complex64)
    expected, watch = torch.linalg.pinv(matrix), FlopWatch()
    watch.start()
    try:
        watched = torch.linalg.pinv(matrix)
    finally:
        watch.stop()
    torch.testing.assert_close(watched, expected)


@cases.on(1)
def test_recomputation_frozen_weights_and_the_optimizer_add_nothing():
    batches = texts([8] * 3)
    for use_reentrant in (False, True):
        model = llama()
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        assert measured_flops(model.train(), batches) == pytest.approx(plain_flops(llama(), batches))
    model = llama()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("q_proj" in name)
    expected = plain_flops(model, batches)
    assert expected < 0.75 * plain_flops(llama(), batches)

    def muon(parameters):
        return torch.optim.Muon([each for each in parameters if each.requires_grad])

    # The fused kernel gives the first layer's keys and values a gradient too.
    assert measured_flops(model, batches, optimizer=muon) == pytest.approx(expected, rel=0.02)


@cases.on(1)
def test_it_is_unknown_where_an_operator_has_no_formula_or_the_shapes_do_not_decide():
    inputs, calls = [torch.ones(2, length, 3) for length in range(2, 12)], iter(range(1, 100))

    @torch.library.custom_op("tests::own_attention", mutates_args=())
    def own_attention(batch: torch.Tensor) -> torch.Tensor:
        return batch + 1

    assert measured_flops(mlp(), inputs, lambda model, batch: model(own_attention(batch)).sum()) is None

    def every_other_is_longer(model, batch):
        return model(batch.repeat(1 + next(calls) % 2, 1, 1)).sum()

    assert measured_flops(mlp(), inputs, every_other_is_longer) is None


@cases.on(1)
def test_an_exception_in_a_counted_step_leaves_no_mode_behind():
    def fail(model, batch):
        assert not has_dispatch_mode()
        return model(batch).sum()

    with pytest.raises(AssertionError):
        measured_flops(mlp(), [torch.ones(2, 3)] * 3, fail)
    assert not has_dispatch_mode()


@cases.on(2)
def test_ranks_that_share_a_model_or_a_batch_count_it_once():
    batches = texts([8] * 6)
    expected = plain_flops(llama(1), batches)
    for options, margin in (
        ({}, 1e-6),
        ({"fsdp_plugin": FullyShardedDataParallelPlugin(activation_checkpointing=True)}, 1e-6),
        ({"parallelism_config": ParallelismConfig(tp_size=2)}, 0.1),  # Each rank may compute the whole head.
    ):
        assert measured_flops(llama(1), batches, **options) == pytest.approx(expected, rel=margin)
        assert measured_flops.tokens == pytest.approx(6 * 16)


@pytest.mark.slow
@cases.on(2)
def test_pipelines_and_deepspeed():
    batches = texts([8] * 6)
    expected = plain_flops(llama(), batches)
    for options in ({"parallelism_config": ParallelismConfig(pp_size=2)}, sharding.zero(3)):
        assert measured_flops(llama(), batches, **options) == pytest.approx(expected, rel=0.02)
        assert measured_flops.tokens == pytest.approx(6 * 16)


@pytest.mark.slow
@cases.on(2)
def test_a_split_sequence_counts_once():
    accelerator, model = Accelerator(parallelism_config=ParallelismConfig(cp_size=2), peak_flops=PEAK), llama()
    expected = plain_flops(model, texts([8]))
    loader = DataLoader(texts([8] * 4), 1, collate_fn=lambda samples: samples[0])
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for batch in loader:
        with accelerator.maybe_context_parallel([batch["input_ids"]], [1]):
            accelerator.backward(model(**batch).loss)
        optimizer.step()
    figures = accelerator.throughput()
    assert figures["tokens_per_second"] * figures["step_seconds"] == pytest.approx(16)
    # Ring attention leaves out some of the blocks that the causal mask hides.
    assert figures["mfu"] * 2 * PEAK * figures["step_seconds"] == pytest.approx(expected, rel=0.05)


@cases.on(1)
def test_optimize_gets_the_formula():
    model, batches = llama(), texts(range(4, 9))
    with counted_steps() as start:
        flops = measured_flops(copy.deepcopy(model), batches, optimize="tf32")
    assert flops == pytest.approx(plain_flops(model, batches), rel=0.01) and not start.called


@pytest.mark.slow
@cases.on(1)
def test_compiled_code_stays_compiled():
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *values: calls.append(None) or graph(*values)

    try:
        assert not has_compiled_code()
        model = torch.compile(mlp(), backend=backend)
        assert measured_flops(model, [torch.ones(2, 3)] * 4, lambda model, batch: model(batch).sum()) is None
        assert (len(graphs), len(calls)) == (1, 4) and has_compiled_code()
        batches = texts([8] * 3)
        assert measured_flops(llama(), batches) == pytest.approx(plain_flops(llama(), batches), rel=0.01)
    finally:
        torch.compiler.reset()


@pytest.mark.slow
@cases.on(1)
def test_a_step_that_is_compiled_whole_is_measured_and_the_meter_is_not_traced():
    accelerator, model = Accelerator(report_every=3), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))

    @torch.compile(backend="eager")
    def step(batch):
        accelerator.backward(model(batch).sum())
        optimizer.step()
        optimizer.zero_grad()

    try:
        with warnings.catch_warnings(record=True) as caught:
            for batch in accelerator.prepare(DataLoader(torch.ones(24, 3), 2)):
                step(batch)
        assert not [each for each in caught if "perf_counter" in str(each.message)]
        figures = accelerator.throughput()
        assert figures["samples_per_second"] * figures["step_seconds"] == pytest.approx(2)
    finally:
        torch.compiler.reset()
