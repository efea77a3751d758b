"""How long `paceline plan` takes, from its start to its exit, for a Llama of 8 and one of 70 billion parameters."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256}
LLAMA |= {"num_key_value_heads": 8, "max_position_embeddings": 8192}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The sizes, the devices and the global batch.
JOBS = {"llama-8b": ((4096, 14336, 32, 32), 8, 64), "llama-70b": ((8192, 28672, 80, 64), 512, 1024)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or JOBS:
            sizes, devices, batch = JOBS[name]
            Path(folder, name).mkdir()
            Path(folder, name, "config.json").write_text(json.dumps(LLAMA | dict(zip(SIZES, sizes, strict=True))))
            flags = f"--num_processes {devices} --device_memory 80GB --seq_len 4096 --global_batch_size {batch}"
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "paceline", "plan", name, *flags.split()], cwd=folder, check=True)
            print(f"\n{name} on {devices} devices: {time.perf_counter() - start:.0f} s\n", flush=True)
