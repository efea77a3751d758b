"""Finding a project's files, and giving each to the check for its kind."""

from __future__ import annotations

import ast
import importlib.metadata
import importlib.util
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from paceline._internal.cli.doctor.configs import check_config, check_requirements
from paceline._internal.cli.doctor.findings import Finding, Verdict, in_order
from paceline._internal.cli.doctor.python_code import check_python
from paceline._internal.cli.doctor.shell import check_commands
from paceline._internal.core.errors import SettingError

_CONFIGS = frozenset({".yaml", ".yml", ".json"})
_SCRIPTS = frozenset({".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".pbs", ".mk", "makefile", "dockerfile"})
_REQUIREMENTS = re.compile(
    r".*(requirements|constraints).*\.(txt|in)|setup\.(py|cfg)|pyproject\.toml|environment\.ya?ml"
)
_SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages"})
_LARGEST_CONFIG = 1 << 20  # A larger JSON or YAML file holds data.
# Parsing is what takes the time, and most files of a large project have nothing to do with Accelerate.
_CONCERNS_US = re.compile(rb"""(from|import|,)\s+accelerate\b|["']accelerate\b|is_accelerate_version|accelerator\.""")
_LINES_PER_CELL = 100_000
_MAGIC = re.compile(r"^([ \t]*)(?:\w+\s*=\s*)?[!%](?:.*\\\n)*.*", re.M)


def locate(target: str) -> list[Path]:
    """A path, or the folders of an installed package. Finding a package does not import it."""
    path = Path(target).expanduser()
    if target and path.exists():
        return [path]
    names = [target.replace("-", "_")]
    if not (names[0].isidentifier() and importlib.util.find_spec(names[0])):
        names = [name for name, owners in importlib.metadata.packages_distributions().items() if target in owners]
    specs = filter(None, (importlib.util.find_spec(name) for name in names if name.isidentifier()))
    places = [place for spec in specs for place in spec.submodule_search_locations or [spec.origin or ""]]
    if not (paths := [Path(place) for place in places if os.path.exists(place)]):
        raise SettingError(f"There is no folder, file or installed package {target!r}. Check the path or the name.")
    return paths


class Scan:
    def __init__(self) -> None:
        self.files = 0
        self._findings: list[tuple[Finding, str | None]] = []
        self._assigned: set[str] = set()

    def findings(self) -> list[Finding]:
        return in_order(finding for finding, unless in self._findings if unless not in self._assigned)

    def add(self, root: Path) -> None:
        before = self.files, len(self._findings)
        for path in self._files(root):
            try:
                self._check(path)
            except OSError as error:
                self._unreadable(error)
            except SyntaxError as error:
                self._unread(path, error.lineno or 1, f"This Python cannot parse it: {error.msg}")
            except (ValueError, RecursionError, MemoryError) as error:
                self._unread(path, 1, f"It cannot be parsed: {error}")
        if before == (self.files, len(self._findings)):
            kinds = "Python file, notebook, config file, shell script or list of requirements"
            self._unread(root, 1, f"Found no {kinds} here. If this is a wheel or an archive, unpack it first")

    def _files(self, root: Path) -> Iterator[Path]:
        if not root.is_dir():
            yield root
            return
        for folder, folders, names in os.walk(root, onerror=self._unreadable):
            folders[:] = sorted(each for each in folders if not _is_foreign(Path(folder, each)))
            yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names)))

    def _check(self, path: Path) -> None:
        name = path.name.lower()
        kind = path.suffix.lower() or name
        is_config = kind in _CONFIGS and path.stat().st_size <= _LARGEST_CONFIG
        is_requirements = _lists_requirements(path)
        if not (is_config or kind in (".py", ".ipynb", *_SCRIPTS) or is_requirements):
            return
        data = path.read_bytes()
        self.files += 1
        if kind == ".py" and _CONCERNS_US.search(data):
            self._check_python(path, _parse(data))
        elif kind == ".ipynb" and b"accelerat" in data:
            self._check_notebook(path, data)
        if kind == ".ipynb" or (kind == ".py" and name != "setup.py"):
            return
        text = data.decode(json.detect_encoding(data), errors="replace")
        found = [*check_config(path, text)] if is_config else []
        found += check_requirements(path, text) if is_requirements else []
        if kind in (*_SCRIPTS, ".yaml", ".yml"):
            found += (Finding(path, line, Verdict.FAILS, message) for line, message in check_commands(text))
        self._findings += ((each, None) for each in found)

    def _check_python(self, path: Path, statements: list[ast.stmt], is_notebook: bool = False) -> None:
        uses = check_python(statements)
        self._assigned |= uses.assigned
        for use in uses.found:
            cell, line = divmod(use.line, _LINES_PER_CELL) if is_notebook else (None, use.line)
            self._findings.append((Finding(path, line, use.verdict, use.message, cell), use.unless_assigned))

    def _check_notebook(self, path: Path, data: bytes) -> None:
        statements: list[ast.stmt] = []
        for number, source in _code_cells(data):
            for line, message in check_commands(source):
                self._findings.append((Finding(path, line, Verdict.FAILS, message, number), None))
            if re.match(r"\s*%%(?!writefile|time|capture)", source):
                continue
            try:
                cell = _parse(_MAGIC.sub(lambda magic: f"{magic[1]}pass" + "\n" * magic[0].count("\n"), source))
            except SyntaxError as error:
                if "accelerat" in source:
                    self._unread(path, error.lineno or 1, f"This Python cannot parse it: {error.msg}", number)
                continue
            statements += (ast.increment_lineno(each, number * _LINES_PER_CELL) for each in cell)
        self._check_python(path, statements, is_notebook=True)

    def _unreadable(self, error: OSError) -> None:
        self._unread(Path(error.filename or ""), 1, error.strerror or str(error))

    def _unread(self, path: Path, line: int, reason: str, cell: int | None = None) -> None:
        self._findings.append((Finding(path, line, Verdict.UNREAD, f"{reason}.", cell), None))


def _lists_requirements(path: Path) -> bool:
    is_in_their_folder = path.parent.name == "requirements" and path.suffix in (".txt", ".in")
    return is_in_their_folder or bool(_REQUIREMENTS.fullmatch(path.name.lower()))


def _is_foreign(folder: Path) -> bool:
    """Hidden folders, caches and environments hold other people's code."""
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return folder.name.startswith(".") or folder.name in _SKIPPED_FOLDERS or is_environment


def _parse(source: str | bytes) -> list[ast.stmt]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such as those about escapes in the project's strings.
        return ast.parse(source).body


def _code_cells(data: bytes) -> list[tuple[int, str]]:
    try:
        cells = enumerate(json.loads(data)["cells"], 1)
        return [(number, "".join(cell["source"])) for number, cell in cells if cell["cell_type"] == "code"]
    except (KeyError, TypeError):
        raise ValueError("it is not a notebook of format 4") from None
