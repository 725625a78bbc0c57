"""Reading the content of a table file: decompression, text decoding, workbooks and Parquet."""

import importlib
import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import pandas as pd

from training.data.limits import MAX_TABLE_BYTES
from training.data.names import format_names
from training.data.tabular.formats import ARCHIVE_SUFFIX, COMPRESSION_MODULES
from training.errors import UserError

READ_CHUNK_BYTES = 2**24
# The encoding in which Excel on Windows saves "CSV" in the Americas and Western Europe.
LEGACY_ENCODING = "windows-1252"
_SAVE_HINT = 'Save it as "CSV UTF-8".'


def read_text(path: Path, encoding: str | None, format_version: int, notes: list[str]) -> str:
    """Return the text of a file in `encoding`, by default Unicode or else Windows-1252."""
    content = _read_bytes(path)
    if format_version < 2 and not encoding and b"\0" in content[:4]:
        encoding = json.detect_encoding(content)  # Release 0.1.0 read UTF-16 without a BOM.
    if encoding:
        try:
            text = content.decode(encoding).removeprefix("\ufeff")
        except LookupError as error:
            raise UserError(f"Unknown --encoding. Received: encoding={encoding!r}") from error
        except UnicodeError as error:
            line_number = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise UserError(
                f"{path}, row {line_number}: this is not {encoding} text. Change --encoding."
            ) from error
    else:
        from bs4.dammit import UnicodeDammit

        # It honors a byte-order mark. Statistical detectors misread short files.
        decoded = UnicodeDammit(content, user_encodings=["utf-8", LEGACY_ENCODING])
        text = decoded.unicode_markup or ""
        if content and not (decoded.original_encoding or "").startswith("utf"):
            notes.append(
                f"{path} is read as {decoded.original_encoding}. --encoding overrides this."
            )
    if "\0" in text:
        raise UserError(f"{path} is not a text file, or needs --encoding. {_SAVE_HINT}")
    return text


def read_workbook_text(path: Path, notes: list[str]) -> str:
    """Return the first sheet of a workbook as CSV, with its title rows and footers."""
    content = io.BytesIO(_read_bytes(path))
    with _translate_errors(path, _SAVE_HINT), pd.ExcelFile(content, engine="calamine") as workbook:
        sheet_name, *other_names = map(str, workbook.sheet_names)
        cells = workbook.parse(sheet_name, header=None, dtype=object, keep_default_na=False)
    if other_names:
        notes.append(
            f"Using the first sheet of {path}, {sheet_name!r}, and not {format_names(other_names)}."
        )
    return cells.to_csv(header=False, index=False, lineterminator="\n")


def read_parquet(path: Path) -> pd.DataFrame:
    """Return the content of a Parquet file."""
    content = io.BytesIO(_read_bytes(path))
    with _translate_errors(path):
        return pd.read_parquet(content)


def _read_bytes(path: Path) -> bytes:
    """Return the decompressed content of `path`, or raise `UserError` if it is too large."""
    if (size := path.stat().st_size) > MAX_TABLE_BYTES:
        raise UserError(f"{path} has {size:,} bytes; the limit is {MAX_TABLE_BYTES:,}.")
    if path.suffix.lower() not in (*COMPRESSION_MODULES, ARCHIVE_SUFFIX):
        return path.read_bytes()
    content = io.BytesIO()
    with _translate_errors(path), _open_compressed(path) as file:
        for chunk in iter(partial(file.read, READ_CHUNK_BYTES), b""):
            content.write(chunk)
            if content.tell() > MAX_TABLE_BYTES:
                raise ValueError(f"it expands to over {MAX_TABLE_BYTES:,} bytes, the limit")
    return content.getvalue()


def _open_compressed(path: Path) -> IO[bytes]:
    if module_name := COMPRESSION_MODULES.get(path.suffix.lower()):
        return importlib.import_module(module_name).open(path)
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise ValueError(f"it contains {len(names)} files; expected one")
        return archive.open(names[0])


@contextmanager
def _translate_errors(path: Path, hint: str = "") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Each decoder has its own exception types.
        raise UserError(f"Cannot read {path}: {str(error).rstrip('.')}. {hint}".strip()) from error
