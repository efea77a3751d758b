"""How long transformers' Trainer stands still for a checkpoint: on Accelerate, on Paceline, and in the background.

Each way runs in a process of its own. The stall is the time from the end of a step to the start of the next.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

WAYS = {
    "accelerate": "Accelerate, which does not sync",
    "blocking": "Paceline",
    "background": "Paceline with --checkpoint_every",
}


def measure(arguments):
    if arguments.way != "accelerate":
        import paceline

        paceline.install()
    if arguments.way == "background":
        os.environ["PACELINE_CHECKPOINT_EVERY"] = "1"

    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    ends, starts = [], []

    class Clock(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            starts.append(time.perf_counter())
            # In a real run, the disk has come to rest before the next save.
            get_last_checkpoint(args.output_dir)
            os.sync()

        def on_step_end(self, args, state, control, **kwargs):
            ends.append(time.perf_counter())

    width = arguments.width
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=4 * width, **sizes))
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * (arguments.saves + 2)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        options = {"save_steps": 1, "max_steps": arguments.saves + 1, "report_to": "none"}
        args = TrainingArguments(
            folder, per_device_train_batch_size=1, disable_tqdm=True, save_total_limit=2, **options
        )
        Trainer(model, args, train_dataset=rows, callbacks=[Clock()]).train()
    stalls = [start - end for end, start in zip(ends, starts[1:], strict=False)]
    print(json.dumps({"stalls": stalls, "megabytes": 12 * model.num_parameters() / 1e6}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024, help="The model's hidden size, a multiple of 8.")
    parser.add_argument("--saves", type=int, default=6, help="How many to time, at least 2.")
    parser.add_argument("--folder", help="Where to save. Default: the temporary folder.")
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.way:
        measure(arguments)
        return
    usual = None
    for way, label in WAYS.items():
        command = [sys.executable, __file__, *sys.argv[1:], "--way", way]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
        first, later = result["stalls"][0], statistics.median(result["stalls"][1:])
        usual = usual or later
        print(
            f"{label}: {later:.3f} s for {result['megabytes']:.0f} MB, {later / usual:.2f} of Accelerate's "
            f"(the first save: {first:.3f} s)"
        )


if __name__ == "__main__":
    main()
