"""Context parallelism with packed sequences, sliding windows and padding, against one process."""

import copy
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import paceline
from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline._internal.strategies.fsdp import masked_attention
from tests.support.experts import mixture
from tests.support.harness import Cases
from tests.support.sharding import VOCABULARY, WIDTH, layout, llama

cases = Cases(__file__)
LENGTH = 24
DOCUMENTS = [[5, 14, 2, 1, 1, 1], [12, 12]]


def model_of(kind, **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | heads | changes))


def gemma():
    return model_of("gemma3_text", sliding_window=4, layer_types=["sliding_attention", "full_attention"])


def plain():
    tokens = torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "labels": tokens.clone()}


def packed():
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in DOCUMENTS])
    return plain() | {"position_ids": positions, "labels": plain()["labels"].masked_fill(positions == 0, -100)}


def padded(*hidden, ignores=True):
    mask = torch.ones(2, LENGTH, dtype=torch.long)
    for span in hidden:
        mask[0, span] = 0
    return plain() | {"attention_mask": mask, "labels": plain()["labels"].masked_fill((mask == 0) & ignores, -100)}


def assert_follows_plain(model, *batches, options=None, tolerance=1e-5):
    accelerator, reference = Accelerator(**options or layout(cp_size=2)), copy.deepcopy(model)
    model = accelerator.prepare(model)
    for batch in batches:
        expected = reference(**batch, use_cache=False).loss
        expected.backward()
        batch = {name: each.to(accelerator.device) for name, each in batch.items()}
        with accelerator.maybe_context_parallel(list(batch.values()), [1] * len(batch)):
            loss = model(**batch).loss
            accelerator.backward(loss)
        gradients = {name: each.grad.full_tensor().cpu() for name, each in model.named_parameters()}
        wanted = {name: each.grad for name, each in reference.named_parameters()}
        torch.testing.assert_close((loss.cpu(), gradients), (expected, wanted), atol=tolerance, rtol=tolerance)


@cases.on(2, on_gpus=True)
def test_packed_sequences_and_windows():
    assert_follows_plain(model_of("llama"), packed())
    assert_follows_plain(gemma(), packed())
    with mock.patch.object(masked_attention, "_TILE", 3):
        assert_follows_plain(model_of("mistral", sliding_window=7), plain(), packed())


@pytest.mark.slow
@cases.on(2)
def test_padding():
    left, right, inside = slice(7), slice(15, None), slice(9, 11)
    batches = padded(left), padded(right), padded(left, inside, right), padded(right, ignores=False)
    assert_follows_plain(gemma(), *batches)


@pytest.mark.slow
@cases.on(2)
def test_no_mask_grows_with_the_sequence():
    sizes, kernel = [], torch.nn.functional.scaled_dot_product_attention

    def recording(*args, attn_mask=None, **kwargs):
        sizes.append(0 if attn_mask is None else attn_mask.numel())
        return kernel(*args, attn_mask=attn_mask, **kwargs)

    accelerator = Accelerator(**layout(cp_size=2))
    model = accelerator.prepare(gemma())
    for batch in (packed(), padded(slice(7))):
        patched = mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", recording)
        with patched, accelerator.maybe_context_parallel(list(batch.values()), [1] * len(batch)), torch.no_grad():
            model(**batch)
    assert max(sizes) == 4 * 8  # One window of queries, and two of keys.


@pytest.mark.slow
@cases.on(2)
def test_heads_that_the_ranks_do_not_divide_and_recomputation():
    for heads, key_heads in [(4, 1), (3, 3), (3, 1)]:
        changes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "hidden_size": 24}
        assert_follows_plain(model_of("mistral", sliding_window=5, **changes), packed())
    recomputing = {"fsdp_plugin": FullyShardedDataParallelPlugin(activation_checkpointing=True)}
    assert_follows_plain(gemma(), packed(), plain(), options=layout(cp_size=2) | recomputing)
    model = gemma()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_follows_plain(model, packed())
    # Llama ignores a window in its configuration.
    assert_follows_plain(llama(sliding_window=4), plain())


@pytest.mark.slow
@cases.on(2, on_gpus=True)
def test_bf16():
    options = layout(cp_size=2) | {"mixed_precision": "bf16"}
    assert_follows_plain(
        model_of("mistral", sliding_window=7), packed(), padded(slice(7)), options=options, tolerance=0.1
    )


@pytest.mark.slow
@cases.on(2)
def test_the_auxiliary_loss_is_that_of_whole_sequences():
    assert_follows_plain(
        mixture(output_router_logits=True, router_aux_loss_coef=0.5), padded(slice(15, None)), packed()
    )


@pytest.mark.slow
@cases.on(4)
def test_four_parts_and_split_layers():
    assert_follows_plain(gemma(), packed(), padded(slice(7)), options=layout(cp_size=4))
    assert_follows_plain(model_of("mistral", sliding_window=7), packed(), options=layout(cp_size=2, tp_size=2))


@cases.on(2)
def test_other_masks_are_refused():
    accelerator = Accelerator(**layout(cp_size=2))
    model, tokens, heads = accelerator.prepare(llama()), plain()["input_ids"], torch.ones(1, 1, 4, 4)
    for call, message in [
        (lambda: model(tokens, attention_mask=torch.ones(2, 1, LENGTH, LENGTH)), "one value for each token"),
        (lambda: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, heads), "no attn_mask"),
    ]:
        with pytest.raises(paceline.PacelineError, match=message), accelerator.maybe_context_parallel([tokens], [1]):
            call()
