"""Where an extra is missing, each example ends with the command that installs it."""

import json
import sys

import pytest

from tests.integration.examples.support import EXAMPLES, run_script

OPTIONAL = ["PIL", "accelerate", "bitsandbytes", "datasets", "peft", "sklearn", "tqdm", "transformers"]
NEEDS = {
    "big_model_inference.py": "transformers",
    "fine_tune.py": "transformers",
    "image_classification.ipynb": "pillow",
    "image_classification.py": "pillow",
    "qlora.py": "bitsandbytes peft transformers",
    "resumable_training.py": "pillow",
    "text_classification.ipynb": "datasets transformers",
    "text_classification.py": "datasets scikit-learn transformers",
    "transformers_trainer.py": "datasets transformers",
}


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.*py*")))
def test_an_example_names_what_to_install(name, tmp_path, monkeypatch):
    path = EXAMPLES / name
    if path.suffix == ".ipynb":
        cells = [each for each in json.loads(path.read_text())["cells"] if each["cell_type"] == "code"]
        path = tmp_path / "notebook.py"
        path.write_text("".join(cells[0]["source"]))
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delitem(sys.modules, "image_classification", raising=False)
    for module in OPTIONAL:
        monkeypatch.setitem(sys.modules, module, None)  # Python's own mark for a module that cannot be imported.
    with pytest.raises(SystemExit, match=f"run: pip install {NEEDS[name]}$"):
        run_script(path)
