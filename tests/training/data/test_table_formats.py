"""A table gives the same dataset in every file format, and as a DataFrame."""

import gzip

import numpy as np
import pandas as pd
import pytest

from training import UserError
from training.data import load
from training.data.tabular import files

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": range(60),
        "île": pd.Categorical(RNG.choice(["Curaçao", "Réunion €", None], 60)),
        "length": np.where(np.arange(60) % 9, RNG.normal(size=60).round(4), np.nan),
        "count": pd.array(RNG.choice([1, 2, 30, None], 60), "Int64"),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 999, 60), "h"),
        "is_adult": RNG.random(60) < 0.5,
        "y": RNG.choice([3, 7], 60),
    }
)


def write_csv(**options):
    return lambda frame, path: frame.to_csv(path, index=False, **options)


WRITERS = {
    "a.csv.gz": write_csv(),
    "a.tsv.bz2": write_csv(sep="\t"),
    "a.csv.xz": write_csv(),
    "a.csv.zip": write_csv(),
    "windows.csv": write_csv(encoding="cp1252", sep=";", decimal=","),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2),
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "a.csv"
    FRAME.to_csv(path, index=False)
    dataset = load(path, label="y")
    assert len(dataset.schema.columns) == 5
    return dataset


def assert_same_dataset(actual, expected):
    assert (actual.fingerprint, actual.schema) == (expected.fingerprint, expected.schema)


@pytest.mark.parametrize("name", WRITERS)
def test_file_gives_the_dataset_of_the_clean_csv(tmp_path, expected, name):
    WRITERS[name](FRAME, tmp_path / name)
    assert_same_dataset(load(tmp_path / name, label="y"), expected)


def test_frame_gives_the_dataset_of_the_clean_csv(expected):
    assert_same_dataset(load(FRAME, label="y"), expected)
    assert_same_dataset(load((FRAME.drop(columns="y"), FRAME.y)), expected)


def test_encoding_and_delimiter_override_the_defaults(tmp_path, expected):
    path = tmp_path / "a.csv"
    FRAME.to_csv(path, index=False, encoding="mac_roman", sep="^")
    assert_same_dataset(load(path, label="y", encoding="mac_roman", delimiter="^"), expected)
    for options, message in (
        ({"encoding": "utf-8"}, "row 1: this is not utf-8"),
        ({"encoding": "klingon"}, "Received: encoding='klingon'"),
        ({"delimiter": "^^"}, "one character"),
    ):
        with pytest.raises(UserError, match=message):
            load(path, label="y", **options)


@pytest.mark.parametrize("suffix", ["csv.gz", "parquet"])
def test_split_files_are_found_in_any_format(tmp_path, suffix):
    for name, frame in (("train", FRAME[:45]), ("test", FRAME[45:])):
        WRITERS[f"a.{suffix}"](frame, tmp_path / f"{name}.{suffix}")
    for source in (tmp_path, tmp_path / f"train.{suffix}"):
        assert len(load(source, label="y").test) == 15


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz", "a.csv.zip"])
def test_damaged_file_is_reported(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04")
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        load(tmp_path / name, label="y")


def test_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_TABLE_BYTES", 1000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 1000))
    with pytest.raises(UserError, match="expands to over 1,000 bytes"):
        load(tmp_path / "a.csv.gz", label="y")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (FRAME[:0], "no rows"),
        (FRAME.assign(tags=[[1]] * 60), "'tags' has nested values"),
        (FRAME.rename(columns={"day": "count"}), "more than one column is named 'count'"),
        ((FRAME, FRAME.y[:5]), "one label for each of 60 rows"),
        ({"test": FRAME}, "no train split"),
        ((np.zeros((9, 2)), np.arange(9)), "--label applies only to tables"),
    ],
)
def test_invalid_in_memory_data_is_rejected(source, message):
    with pytest.raises(UserError, match=message):
        load(source, label="y")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_format_1_reads_unicode_without_a_byte_order_mark(tmp_path, encoding):
    FRAME.to_csv(tmp_path / "a.csv", index=False, encoding=encoding)
    FRAME.to_csv(tmp_path / "b.csv", index=False)
    assert_same_dataset(
        *(load(tmp_path / name, label="y", format_version=1) for name in ("a.csv", "b.csv"))
    )
