"""`paceline doctor` finds each planted fault and nothing else, and is clean on the libraries that Paceline supports."""

import contextlib
import io
import json
import re
from pathlib import Path

import pytest

from paceline._internal.cli.main import main
from tests.integration.compat.doctor_project import CONFIG, FILES, NOTEBOOK
from tests.support.harness import Cases

cases = Cases(__file__)


def doctor(*arguments):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), pytest.raises(SystemExit) as stop:
        main(["doctor", *map(str, arguments)])
    return stop.value.code, output.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


@cases.on(1)
def test_finds_each_planted_fault_and_nothing_else(folder):
    write(folder, FILES)
    with contextlib.chdir(folder):
        code, output = doctor(".", "--json")
    findings = json.loads(output)["findings"]
    missed = []
    for name, text in FILES.items():
        for number, line in enumerate(text.split("\n"), 1):
            for verdict, words in re.findall(r"# (fails|differs|not checked): (.*?)(?=  #|$)", line):
                here = [each for each in findings if (each["path"], each["line"]) == (name, number)]
                if found := [each for each in here if each["verdict"] == verdict and words in each["message"]]:
                    findings.remove(found[0])
                else:
                    missed.append(f"{name}:{number}: {line}")
    assert not missed and not findings, "\n".join(map(str, missed + findings))
    assert code == 1
    assert not (folder / "it_ran").exists()


@cases.on(1)
def test_is_clean_on_the_libraries():
    code, output = doctor("transformers", "peft", "trl", "diffusers", "sentence-transformers")
    read = re.fullmatch(r"Read ([\d,]+) files: 0 failures, 0 differences\.\n", output)
    assert code == 0 and read, output
    assert int(read[1].replace(",", "")) > 3000


@cases.on(1)
def test_a_notebook_is_one_program_with_lines_by_cell(folder):
    write(folder, {"a.ipynb": json.dumps(NOTEBOOK), "b.ipynb": "<<<<<<< accelerate"})
    *lines, last = doctor(folder)[1].replace(f"{folder}/", "").splitlines()
    assert [line.split(": ")[:2] for line in lines] == [
        ["a.ipynb:cell 3:1", "fails"],
        ["a.ipynb:cell 3:2", "fails"],
        ["b.ipynb:1", "not checked"],
    ]
    assert last == "Read 2 files: 2 failures, 0 differences. Could not check 1 file."


@cases.on(1)
def test_files_read_the_same_however_they_were_saved(folder):
    files = {
        "train.py": "# coding: {}\n# é\nfrom accelerate import no_such_name\n",
        "run.sh": "# é\naccelerate launch \\\n  --fp16 train.py\n",
        "config.yaml": CONFIG.replace("num_processes", "num_proceses"),
        "requirements.txt": "# é\ntorch\naccelerate<1\n",
    }
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        for newline in "\n", "\r\n":
            saved = {name: text.replace("\n", newline).encode(encoding) for name, text in files.items()}
            python = "latin-1" if encoding == "utf-16" else encoding  # Python itself reads no UTF-16.
            saved["train.py"] = (
                files["train.py"].format(python.removesuffix("-sig")).replace("\n", newline).encode(python)
            )
            write(folder, saved)
            findings = json.loads(doctor(folder, "--json")[1])["findings"]
            assert [(Path(each["path"]).name, each["line"]) for each in findings] == [(n, 3) for n in sorted(files)]


@cases.on(1)
def test_differences_alone_do_not_fail(folder):
    write(folder, {"requirements\x1b[2J.txt": "accelerate<1"})
    code, output = doctor(folder)
    assert code == 0 and "1 difference." in output
    assert "\x1b" not in output


@cases.on(1)
def test_an_installed_package_is_not_imported(folder):
    write(folder, {"some_package/__init__.py": "raise SystemExit(7)", "some_package/a.py": "import accelerate.nothing"})
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        code, output = doctor("some-package")
    assert code == 1 and "some_package/a.py:1: fails" in output


@cases.on(1)
def test_pins_in_a_folder_of_requirements_and_in_a_conda_environment(folder):
    pins = {"requirements/base.txt": "accelerate<1", "environment.yml": "dependencies:\n  - accelerate==0.30.0\n"}
    write(folder, pins | {"notes.txt": "accelerate<1"})
    assert "Read 2 files: 0 failures, 2 differences." in doctor(folder)[1]


@cases.on(1)
def test_deepspeed_without_a_step(folder):
    script = (
        "from accelerate import Accelerator, DeepSpeedPlugin\n"
        "accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin())\n"
        "accelerator.backward(loss)\n"
    )
    write(folder, {"without.py": script, "with.py": script + "optimizer.step()\n"})
    found, last = doctor(folder)[1].splitlines()
    assert "without.py:3: differs" in found and "optimizer.step()" in found
    assert last == "Read 2 files: 0 failures, 1 difference."


@cases.on(1)
def test_a_path_with_nothing_to_read_is_not_called_clean(folder):
    write(folder, {"project.whl": b"PK"})
    for target in folder, folder / "project.whl":
        assert f"{target}:1: not checked: Found no Python file" in doctor(target)[1]


@cases.on(1)
def test_a_wrong_path_is_an_error():
    for target in "no/such/folder", "no_such_package", "":
        code, output = doctor(target)
        assert code == 2 and "There is no folder, file or installed package" in output
