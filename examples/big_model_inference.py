"""Generate text with a model that does not fit in memory. It fills the GPUs, then RAM, and the rest stays on disk.

python examples/big_model_inference.py --max_memory cpu=200MB --prompt "The capital of France is"
"""

import argparse
import tempfile
from collections import Counter

from inputs import positive, require

import paceline

require("transformers")
paceline.install()  # Before transformers is imported. It then gets Paceline when it asks for `accelerate`.

import transformers

from paceline.utils import convert_file_size_to_int


def budget(text):
    device, _, size = text.partition("=")
    if not size or not (device == "cpu" or device.isdigit()):
        raise argparse.ArgumentTypeError(f"{text} is not a device and a size, such as 0=10GiB or cpu=200MB")
    try:
        return int(device) if device.isdigit() else device, convert_file_size_to_int(size)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub name, or a folder.")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=positive(int), default=20, help="How many to generate, at most.")
    parser.add_argument("--max_memory", type=budget, nargs="+", help="As in 0=10GiB cpu=30GiB. Default: what is free.")
    args = parser.parse_args()
    if not args.prompt.strip():
        parser.error("--prompt is empty. Give a text to continue.")
    return args


def main():
    args = parse_arguments()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    # Weights on disk are read from the model's own files. The folder gets only those that have to be converted.
    with tempfile.TemporaryDirectory(prefix="offload-", dir=".") as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, device_map="auto", max_memory=args.max_memory and dict(args.max_memory), offload_folder=folder
        )
        places = getattr(model, "hf_device_map", {"": str(model.device)})
        print("Modules on each device:", dict(Counter(places.values())))
        prompt = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
        if model.device.type != "meta":  # Otherwise the first layer is offloaded, and fetches its inputs itself.
            prompt = prompt.to(model.device)
        tokens = model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False)
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
