"""`save_model` over an earlier model, killed at each file operation, and writers that find the disk full."""

import errno
import itertools
import os
import shutil

import pytest
import torch
from transformers import LlamaForCausalLM

from paceline import Accelerator, PacelineError, disk_offload, utils
from paceline.tracking import JSONLinesTracker
from tests.distributed.checkpoint.test_crashes import interrupted
from tests.support.checkpoints import no_room_beyond
from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import llama

cases = Cases(__file__)
# Each is a limit for the shards, and whether to write safetensors.
WHOLE, TWO, THREE, WHOLE_BIN, TWO_BIN = ("1GB", True), (7000, True), (4500, True), ("1GB", False), (7000, False)


def kill_at_each_operation(folder, changes):
    def found(**options):
        loaded = LlamaForCausalLM.from_pretrained(folder / "model", **options).state_dict()
        (which,) = [each for each in (old, new) if all(torch.equal(loaded[k], v) for k, v in each.state_dict().items())]
        return which

    accelerator, (old, new) = Accelerator(), (llama(seed, num_hidden_layers=1) for seed in (1, 2))
    os.fsync, real_sync = lambda descriptor: None, os.fsync
    for before, after in changes:
        old.config.save_pretrained(folder / "before")
        (folder / "before" / "model-notes.txt").write_text("mine")
        accelerator.save_model(old, folder / "before", *before)
        accelerator.save_model(new, folder / "fresh", *after)
        kept = {name for name in os.listdir(folder / "before") if before[1] != after[1] or name.endswith(".txt")}
        survivors = []
        for operation in itertools.count():
            shutil.copytree(folder / "before", folder / "model")
            with paceline_warnings():
                stopped = interrupted(lambda: accelerator.save_model(new, folder / "model", *after), operation, "crash")  # noqa: B023
                survivors.append(found())
                if stopped:
                    accelerator.save_model(new, folder / "model", *after)
            # A scratch folder that names no owner yet is removed by a later process only.
            assert {path.name for path in (folder / "model").iterdir() if path.is_file()} == {
                *os.listdir(folder / "fresh"),
                *kept,
                "config.json",
            }
            if not stopped:
                assert found(use_safetensors=after[1]) is new
            shutil.rmtree(folder / "model")
            if not stopped:
                break
        assert survivors[0] is old and survivors == sorted(survivors, key=lambda each: each is new)
        shutil.rmtree(folder / "before"), shutil.rmtree(folder / "fresh")
    os.fsync = real_sync


@cases.on(1)
def test_shards_that_replace_shards_of_the_same_names(folder):
    kill_at_each_operation(folder, [(TWO, TWO)])


@pytest.mark.slow
@cases.on(1)
def test_each_change_of_form(folder):
    within = [(WHOLE, WHOLE), (WHOLE, TWO), (TWO, WHOLE), (THREE, TWO), (TWO_BIN, TWO_BIN), (TWO_BIN, WHOLE_BIN)]
    kill_at_each_operation(folder, [*within, (TWO_BIN, TWO), (TWO, WHOLE_BIN)])


@cases.on(1)
def test_a_file_system_without_hard_links(folder):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    accelerator = Accelerator()
    llama().config.save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "link", refuse)
        for seed in (1, 2):
            accelerator.save_model(llama(seed), folder, *TWO)
    torch.testing.assert_close(LlamaForCausalLM.from_pretrained(folder).state_dict(), llama(2).state_dict())


@cases.on(1)
def test_a_full_disk_gives_the_file_and_the_cause(folder):
    accelerator, model = Accelerator(), llama()
    accelerator.save_model(model, folder / "model")
    before, tracker = (folder / "model" / "model.safetensors").read_bytes(), JSONLinesTracker("run", folder)
    tracker.start()
    index = {str(number): {"dtype": "float32", "shape": []} for number in range(100)}
    for name, write in [
        ("model", lambda: accelerator.save_model(model, folder / "model")),
        ("model", lambda: accelerator.save_model(model, folder / "model", 7000, safe_serialization=False)),
        ("one", lambda: accelerator.save(model.state_dict(), folder / "one")),
        ("two", lambda: accelerator.save(model.state_dict(), folder / "two", safe_serialization=True)),
        ("offload/model.embed_tokens.weight.dat", lambda: disk_offload(llama(), folder / "offload")),
        ("offload/index.json", lambda: utils.save_offload_index(index, folder / "offload")),
        ("run/metrics.jsonl", lambda: tracker.log({"text": "a" * 2000})),
    ]:
        with no_room_beyond(1000, True), pytest.raises(PacelineError) as caught:
            write()
        assert f"{folder / name}: File too large" in str(caught.value) and caught.value.errno == errno.EFBIG
    assert [path.read_bytes() for path in (folder / "model").iterdir()] == [before]
    assert sorted(os.listdir(folder)) == ["model", "offload", "run"] and not os.listdir(folder / "offload")
