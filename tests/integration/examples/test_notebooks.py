"""The notebooks, in a real Jupyter kernel, on two processes."""

import os
import re
import sys

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from tests.integration.examples.support import EXAMPLES, write_language_model, write_reviews

pytestmark = pytest.mark.slow


class ThisPython(AsyncKernelManager):
    kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])


def execute(name, folder, last_cell="", **settings):
    """Runs it with some of its settings changed. Returns what it printed."""
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
    (cell,) = (each for each in notebook.cells if "parameters" in each.metadata.get("tags", ()))
    assert set(settings) <= set(re.findall(r"^(\w+) =", cell.source, re.MULTILINE))
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in settings.items())
    notebook.cells.append(nbformat.v4.new_code_cell(last_cell))
    client = NotebookClient(notebook, kernel_manager_class=ThisPython, timeout=400, startup_timeout=180)
    client.execute(cwd=EXAMPLES, env=os.environ | {"IPYTHONDIR": str(folder), "ACCELERATE_USE_CPU": "true"})
    output = "".join(each.get("text", "") for cell in notebook.cells for each in cell.get("outputs", ()))
    assert "Processes: 2, on cpu" in output and "PacelineWarning" not in output
    return output


def guesses(output):
    return [true == guess for true, guess in re.findall(r"(\w+) is taken for (\w+)", output)]


def test_the_image_notebook_learns_the_digits_and_gets_its_weights_back(tmp_path):
    output = execute("image_classification", tmp_path, NUM_PROCESSES=2, EPOCHS=2)
    assert float(re.search(r"Epoch 2: accuracy ([\d.]+)", output)[1]) > 0.9
    assert len(guesses(output)) == 8 and sum(guesses(output)) >= 6


def test_the_text_notebook_learns_a_csv_file_and_loads_its_model(tmp_path):
    output = execute(
        "text_classification",
        tmp_path,
        "from tests.support.harness import assert_no_real_accelerate; import accelerate; assert_no_real_accelerate()",
        MODEL=str(write_language_model(tmp_path / "encoder", "bert")),
        CSV=str(write_reviews(tmp_path / "reviews.csv")),
        OUTPUT=str(tmp_path / "out"),
        EPOCHS=10,
        LEARNING_RATE=5e-3,
        NUM_PROCESSES=2,
    )
    assert "Epoch 10: accuracy 1.000" in output and guesses(output) == [True] * 4
