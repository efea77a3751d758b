"""Paceline under the name `accelerate`."""

import importlib
import importlib.metadata
import sys

import pytest

from tests.support.harness import SAFE_ENVIRONMENT, Cases, assert_no_real_accelerate, paceline, run

cases = Cases(__file__)


@cases.on(1)
def test_both_names_give_the_same_objects():
    import accelerate
    import accelerate.utils.tqdm

    own = importlib.import_module("paceline")
    assert accelerate.Accelerator is own.Accelerator is importlib.import_module("accelerate.accelerator").Accelerator
    assert accelerate.hooks is own.hooks and accelerate.utils.memory is own.utils.memory
    assert callable(accelerate.utils.tqdm)
    assert accelerate.__version__ == importlib.metadata.version("accelerate") == "1.16.0" != own.__version__
    for name in ("accelerate.core", "accelerate.utils.nothing", "accelerate.test_utils"):
        with pytest.raises(ImportError, match="compatibility"):
            importlib.import_module(name)
    assert not hasattr(accelerate, "nothing") and not hasattr(accelerate.utils, "MegatronLMPlugin")
    for module in ("accelerate", "accelerate.utils", "accelerate.hooks", "paceline", "paceline.utils"):
        with pytest.raises(ImportError, match=r"'MegatronLMPlugin'.*compatibility\.md"):
            exec(f"from {module} import MegatronLMPlugin")


@cases.on(1)
def test_the_libraries_load_and_find_it():
    for name in ("peft", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "diffusers.pipelines.pipeline_utils"):
        importlib.import_module(name)
    for name in ("transformers.utils", "diffusers.utils", "sentence_transformers.util"):
        assert importlib.import_module(name).is_accelerate_available()
    assert_no_real_accelerate()


def test_installing_too_late_is_an_error():
    result = run(sys.executable, "-c", "import accelerate, paceline; paceline.install()", check=False)
    assert result.returncode == 1 and "came too late" in result.stderr


def test_the_launcher_reaches_child_processes_and_keeps_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    (tmp_path / "parent.py").write_text(
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, '-c', 'import accelerate; print(accelerate.__file__)'], check=True)"
    )
    env = {"PYTHONPATH": f"{tmp_path}:{SAFE_ENVIRONMENT['PYTHONPATH']}"}
    lines = paceline("launch", "--cpu", tmp_path / "parent.py", env=env).stdout.splitlines()
    assert lines.count("customised") == 3 and lines[-1].endswith("paceline/__init__.py")
