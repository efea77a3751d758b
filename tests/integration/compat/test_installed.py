"""The wheel and a git install, outside the checkout, in environments that have no Accelerate."""

import shutil
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest

from tests.support.harness import ROOT, run

pytestmark = pytest.mark.slow

OUTSIDE = {"PYTHONPATH": ""}
FOUR_LINES = """
    import torch, paceline
    from accelerate import Accelerator
    accelerator = Accelerator()
    model = torch.nn.Linear(1, 1)
    loader = torch.utils.data.DataLoader(torch.ones(8, 1), 2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
    for batch in loader:
        accelerator.backward(model(batch).sum())
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(accelerator.num_processes, "processes with", paceline.__file__)
"""
TRAINER = """
    import importlib.metadata, pathlib, sys
    from importlib.machinery import PathFinder
    import paceline
    from tests.support.harness import assert_no_real_accelerate
    from tests.integration.transformers.test_trainer import build_trainer, numbers_of
    assert PathFinder.find_spec("accelerate") is None
    assert importlib.metadata.version("accelerate") == "1.16.0"
    assert "hugging" not in str(importlib.metadata.metadata("accelerate")).lower()
    unbroken = numbers_of(build_trainer("run", lora=True))
    trainer = build_trainer("again", lora=True)
    resumed = numbers_of(trainer, resume="run/checkpoint-2")
    assert resumed["metrics"] == unbroken["metrics"]
    assert_no_real_accelerate()
    from diffusers.utils import is_accelerate_available
    assert is_accelerate_available()
    trainer.accelerator.print(trainer.accelerator.num_processes, "processes with", paceline.__file__)
"""
TYPED_USE = """\
from paceline import Accelerator
from paceline.utils import WEIGHTS_NAME, ProjectConfiguration, is_peft_available, set_seed
from paceline.utils.dataclasses import GradScalerKwargs
Accelerator(project_config=ProjectConfiguration("run"), kwargs_handlers=[GradScalerKwargs()])
reveal_type(WEIGHTS_NAME)
set_seed("a text")
"""


def make_environment(folder, hidden=("accelerate", "paceline")):
    """A virtual environment that borrows this one's packages, to spare installing torch again."""
    venv.create(folder / "env", symlinks=True)
    borrowed = folder / "borrowed" / "site-packages"  # dill tells libraries from scripts by this name.
    borrowed.mkdir(parents=True)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.suffix != ".pth" and entry.name.split("-")[0] not in hidden:
            (borrowed / entry.name).symlink_to(entry)
    (next((folder / "env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(f"{borrowed}\n")
    return folder / "env" / "bin"


def install(programs, source):
    run(programs / "python", "-m", "pip", "install", "--quiet", "--no-deps", source, env=OUTSIDE)


def launch_two(programs, folder, script):
    (folder / "train.py").write_text(textwrap.dedent(script))
    command = [programs / "paceline", "launch", "--cpu", "--num_processes", 2, "train.py"]
    output = run(*command, cwd=folder, env=OUTSIDE | {"HF_HOME": str(folder)}, timeout=400).stdout
    assert f"2 processes with {programs.parent}" in output


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, timeout=400)
    return next(folder.glob("paceline-*.whl"))


def test_the_wheel_runs_trainer_where_accelerate_is_not_installed(wheel, tmp_path):
    programs = make_environment(tmp_path)
    install(programs, wheel)
    assert list(programs.parent.glob("lib/*/site-packages/paceline/py.typed"))
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    launch_two(programs, tmp_path, TRAINER)


def test_mypy_resolves_the_public_names_in_the_wheel(wheel, tmp_path):
    """The environment has nothing but the wheel, which spares mypy from reading torch."""
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", wheel, env=OUTSIDE)
    (tmp_path / "use.py").write_text(TYPED_USE)
    result = run(
        sys.executable, "-m", "mypy", "--python-executable", python, "use.py", cwd=tmp_path, env=OUTSIDE, check=False
    )
    lines = result.stdout.splitlines()
    assert [line.split(":")[1] for line in lines if ": error: " in line] == ["6"], result.stdout
    assert "expected" in result.stdout and 'Revealed type is "str"' in result.stdout.replace("builtins.", "")
    check = (
        "import sys, paceline.core.errors; assert 'torch' not in sys.modules and 'site-packages' in paceline.__file__"
    )
    run(python, "-c", check, cwd=tmp_path, env=OUTSIDE)


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a git checkout")
def test_a_git_install_runs_the_four_line_loop(tmp_path):
    programs = make_environment(tmp_path)
    install(programs, f"git+file://{ROOT}")
    launch_two(programs, tmp_path, FOUR_LINES)


@pytest.mark.parametrize("has_accelerate", [False, True])
def test_the_drop_in_switches_a_whole_environment_and_back(wheel, tmp_path, has_accelerate):
    programs = make_environment(tmp_path, hidden=("paceline",) if has_accelerate else ("accelerate", "paceline"))
    install(programs, wheel)
    if has_accelerate:
        _, body = (Path(sysconfig.get_path("scripts")) / "accelerate").read_text().split("\n", 1)
        (programs / "accelerate").write_text(f"#!{programs / 'python'}\n{body}")
        (programs / "accelerate").chmod(0o755)

    def output(program, *arguments):
        return run(programs / program, *arguments, env=OUTSIDE, cwd=tmp_path).stdout

    def contents():
        files = (path for path in programs.parent.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path: path.read_bytes() for path in files if not path.is_symlink()}

    probe = "import importlib.util as u; print(u.find_spec('accelerate'))"
    before = contents()
    assert "disabled" in output("paceline", "dropin", "status") and "paceline" not in output("python", "-c", probe)
    for _ in range(2):
        assert "is enabled" in output("paceline", "dropin", "enable")
    assert "paceline" in output("python", "-c", probe)
    assert output("accelerate", "--version").startswith("paceline")
    assert "disabled" in output("accelerate", "dropin", "disable")
    assert contents() == before
