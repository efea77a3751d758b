"""What SageMaker's toolkit runs on each instance. It is copied into the archive, and uses the standard library only.

The toolkit turns hyperparameters into flags by rules of its own. So the launcher's command travels as JSON, in
hyperparameters whose prefix keeps them off any command line.
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

COMMAND_KEY = "sagemaker_paceline_command_"
LIBRARY_FOLDER = "_paceline"
REQUIREMENTS = {
    "cloudpickle": "cloudpickle>=3",
    "numpy": "numpy>=1.24",
    "packaging": "packaging>=22",
    "psutil": "psutil>=5.9",
    "yaml": "pyyaml>=6",
    "rich": "rich>=13",
    "safetensors": "safetensors>=0.4.3",
    "xxhash": "xxhash>=3",
}


def main() -> int:
    if sys.version_info < (3, 10):  # noqa: UP036 - the image is the user's choice
        sys.exit(f"paceline: this image has Python {sys.version.split()[0]}, and Paceline needs 3.10. Set image_uri.")
    _install_missing()
    parameters = json.loads(os.environ["SM_FRAMEWORK_PARAMS"])
    command = json.loads("".join(parameters[key] for key in sorted(parameters) if key.startswith(COMMAND_KEY)))
    paths = [str(Path(__file__).resolve().parent / LIBRARY_FOLDER), os.environ.get("PYTHONPATH")]
    environment = os.environ | command["variables"] | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if interface := os.environ.get("SM_NETWORK_INTERFACE_NAME"):
        environment.setdefault("NCCL_SOCKET_IFNAME", interface)
    launcher = subprocess.Popen([sys.executable, "-m", "paceline", "launch", *command["words"]], env=environment)
    signal.signal(signal.SIGTERM, lambda number, _: launcher.send_signal(number))
    code = launcher.wait()
    is_first = os.environ["SM_CURRENT_HOST"] == json.loads(os.environ["SM_HOSTS"])[0]
    if code == 0 and is_first and not os.listdir(os.environ["SM_MODEL_DIR"]):
        print(
            f"paceline: {os.environ['SM_MODEL_DIR']} is empty, so SageMaker has no model to upload. "
            "Save the final model in accelerator.model_dir.",
            file=sys.stderr,
        )
    return code if code >= 0 else 128 - code


def _install_missing() -> None:
    missing = [requirement for module, requirement in REQUIREMENTS.items() if not importlib.util.find_spec(module)]
    if missing and subprocess.run([sys.executable, "-m", "pip", "install", *missing], check=False).returncode:
        sys.exit(f"paceline: pip could not install {', '.join(missing)}. Put them in the image, or let it reach PyPI.")


if __name__ == "__main__":
    sys.exit(main())
