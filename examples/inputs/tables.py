"""CSV files, as people and spreadsheets write them."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from inputs import InputError

DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 20


def read_csv(path, columns):
    """A list of texts for each of `columns`. Titles above the header, and empty rows, are passed over."""
    lines = list(io.StringIO(_read_text(path)))
    if any("\0" in line for line in lines):
        raise InputError(f"{path} is not a text file. Save it as CSV in UTF-8.")
    start, delimiter, header = _find_header(path, lines, columns)
    places = [header.index(_plain(name)) for name in columns]
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], start + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and list(map(_plain, cells)) != header:  # Joined files repeat their header.
                rows.append(_pick(f"{path}, line {line}", cells, header, places, delimiter))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f'{path}, line {line}: {error}. Quote the whole text, and write " as "" inside it.') from None
    if not rows:
        raise InputError(f"{path} has a header, but no rows below it.")
    return [list(column) for column in zip(*rows, strict=True)]


def unify_labels(labels):
    """`Spam` and `spam` are one class, and so are `1` and `1.0`. The first spelling names it."""
    names = {}
    return [names.setdefault(re.sub(r"^(-?\d+)[.,]0$", r"\1", _plain(label)), label) for label in labels]


def _read_text(path):
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a CSV file.") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save it as CSV in UTF-8.") from None


def _plain(name):
    """For comparing names. The header of a file that was appended to another may start with a byte order mark."""
    return " ".join(unicodedata.normalize("NFKC", name.strip('\ufeff"')).split()).casefold()


def _find_header(path, lines, columns):
    """The first line that names all the columns. Whichever delimiter makes it do so is the file's."""
    wanted = list(map(_plain, columns))
    if len(set(wanted)) < len(wanted):
        raise InputError(f"The columns {columns} name one twice. Name each once.")
    for number, line in enumerate(lines[: LINES_ABOVE_HEADER + 1]):
        for delimiter in DELIMITERS:
            header = list(map(_plain, next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))))
            if all(name in header for name in wanted):
                if any(header.count(name) > 1 for name in wanted):
                    raise InputError(f"{path}, line {number + 1}: one of {columns} heads two columns. Rename one.")
                return number, delimiter, header
    first = next((f"It starts with {line.strip()[:200]!r}" for line in lines if line.strip()), "It is empty")
    raise InputError(f"{path} has no header with the columns {columns}. {first}. Name your columns: see --help.")


def _pick(where, cells, header, places, delimiter):
    # With a delimiter in an unquoted text, everything after it would land in the wrong column.
    named = max(place for place, name in enumerate(header) if name) + 1
    if any(cells[named:]) or len(cells) > len(header):
        raise InputError(f"{where} has more cells than the header. Put a text that holds {delimiter!r} in quotes.")
    for place in places:
        if place >= len(cells) or not cells[place]:
            raise InputError(f"{where} has nothing in the column {header[place]!r}. Fill it in, or remove the row.")
    return [cells[place] for place in places]
