"""From the bytes of a YAML or JSON file to keys, values and their lines. No tag builds an object."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from paceline._internal.core.errors import SettingError

MAX_BYTES = 64 * 1024
MAX_DEPTH = 8
MAX_ALIASES = 32
MAX_VALUES = 2000

# What comes along with pasted text. Removing it could change a value, so the error names it instead.
_PASTED = {
    "[\u00a0\u202f]": "a no-break space. Type a plain space in its place",
    "[\ufeff\u200b]": "an invisible character. Type the line again",
    "^[\u2018\u201c]|: [\u2018\u201c]": 'a curly quote. Type " in its place',
    "^```": "a Markdown fence. Remove that line",
}
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map")


@dataclass(frozen=True)
class Entry:
    """A key's line and value. The value of a section is a dict of entries."""

    line: int
    value: Any
    spelling: str = ""

    def plain(self) -> Any:
        if not isinstance(self.value, dict):
            return self.value
        # The keys of these are the user's own names, in which case and hyphens count.
        is_verbatim = self.spelling.lower() in ("environment", "tags")
        return {each.spelling if is_verbatim else key: each.plain() for key, each in self.value.items()}


def error_at(path: Path, line: int, message: str) -> SettingError:
    return SettingError(f"{path}, line {line}: {message}")


def note_repeat(path: Path, key: str, earlier: Entry, again: Entry, notes: list[str]) -> None:
    """A key may be set twice only if there is no doubt about its value."""
    if str(earlier.plain()) != str(again.plain()):
        raise error_at(path, again.line, f"{key} is already set on line {earlier.line}. Keep one of them.")
    notes.append(f"{path}, line {again.line}: {key} has the same value on line {earlier.line}. Remove one of them.")


def read_entries(path: Path, notes: list[str]) -> dict[str, Entry]:
    """The file's top-level keys. Faults that change nothing are added to `notes`."""
    data = _read_bytes(path)
    try:
        _check_limits(path, data)
        documents = [node for node in yaml.compose_all(data, _Loader) if node.tag != f"{_TAG}null"]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except yaml.reader.ReaderError as error:
        where = f"{path}, line {len(data[: error.position + 1].splitlines())}" if error.encoding == "utf-8" else path
        raise SettingError(
            f"{where}: this is not UTF-8 text (found {error.character:#04x}). Save the file as YAML or JSON in UTF-8."
        ) from None
    if not documents:
        raise error_at(path, 1, "the file is empty. Delete it, or fill it with `paceline config`.")
    if len(documents) > 1:
        raise error_at(path, documents[1].start_mark.line + 1, "a second document starts here. Keep one.")
    entries = _Builder(path, notes).build(documents[0], depth=0)
    if not isinstance(entries, dict):
        raise error_at(path, documents[0].start_mark.line + 1, "expected lines such as `num_processes: 2`.")
    return entries


class _Loader(yaml.SafeLoader):
    def scan_to_next_token(self) -> None:
        """YAML forbids tabs between tokens, where JSON and people use them. Those inside a value are not touched."""
        reader: Any = super()
        reader.scan_to_next_token()
        while reader.peek() == "\t":
            reader.forward()
            reader.scan_to_next_token()

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """YAML 1.1 reads `30:00` as the number 1800, which nobody means."""
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return f"{_TAG}str" if tag in (f"{_TAG}int", f"{_TAG}float") and ":" in value else tag


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> SettingError:
    marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
    text = marks[0].buffer or ""
    start = f" {error.context} from line {marks[0].line + 1}" if error.context and error.context_mark else ""
    cause = f"{error.problem}{start}. Check the indentation, the quotes and the space after each colon."
    if "\n\t" in text and "\n " in text:
        cause += " The file is indented with both tabs and spaces."
    for pattern, fault in (_PASTED | {r"(^|[ \t,])//": "a // comment. Start a comment with #"}).items():
        if found := re.search(pattern, text, re.MULTILINE):
            cause += f" Line {len(text[: found.end()].splitlines())} has {fault}."
    return error_at(path, marks[-1].line + 1, cause)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SettingError(
            f"Cannot read the config file {path}: {error.strerror}. Check the path, or write one with "
            "`paceline config`."
        ) from None
    if len(data) > MAX_BYTES:
        raise SettingError(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a config file. Check the path.")
    return data


def _check_limits(path: Path, data: bytes) -> None:
    """Done on the stream of events, because composing recurses."""
    depth = aliases = 0
    for event in yaml.parse(data, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_DEPTH or aliases > MAX_ALIASES:
            excess = f"{MAX_DEPTH} levels of nesting" if depth > MAX_DEPTH else f"{MAX_ALIASES} aliases"
            assert event.start_mark is not None
            raise error_at(path, event.start_mark.line + 1, f"a config file may have at most {excess}.")


class _Builder:
    def __init__(self, path: Path, notes: list[str]) -> None:
        self._path, self._notes = path, notes
        self._values = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(node, f"a config file may expand to {MAX_VALUES} values in {MAX_DEPTH} levels at most.")
        if node.tag.removeprefix(_TAG) not in _PLAIN_TAGS:
            raise self._error(node, f"the tag {node.tag} is not allowed. Write a plain value.")
        if isinstance(node, yaml.SequenceNode):
            return [Entry(0, self.build(item, depth + 1)).plain() for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        return self._scalar(node)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be a word, such as num_processes.")
            if key_node.tag == f"{_TAG}merge":
                for part in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(part, yaml.MappingNode):
                        raise self._error(key_node, "only a section can be merged with <<.")
                    merged = self.build(part, depth + 1) | merged
                continue
            spelling = self._text(key_node)
            key = spelling.strip().lower().replace("-", "_")
            entry = Entry(key_node.start_mark.line + 1, self.build(value_node, depth + 1), spelling)
            if entries.setdefault(key, entry) is not entry:
                note_repeat(self._path, key, entries[key], entry, self._notes)
        return merged | entries

    def _scalar(self, node: yaml.Node) -> Any:
        """Numbers are decimal only. YAML would read `1:4` as 64 and `010` as 8."""
        kind, text = node.tag.removeprefix(_TAG), self._text(node)
        if kind == "null":
            return None
        if kind == "bool" and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if kind == "int" and re.fullmatch(r"-?\d{1,18}", text):
            return int(text)
        if kind == "float" and re.fullmatch(r"-?\d+\.\d*", text):
            return float(text)
        return text

    def _text(self, node: yaml.Node) -> str:
        for pattern, fault in _PASTED.items():
            if getattr(node, "style", None) is None and re.search(pattern, node.value):
                raise self._error(node, f"this has {fault}. If it is meant, put the value in straight quotes.")
        # JSON writes a rare character as two escapes.
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def _error(self, node: yaml.Node, message: str) -> SettingError:
        return error_at(self._path, node.start_mark.line + 1, message)
