"""Row counters in a table that is sorted by class must not become model inputs."""

import numpy as np
import pandas as pd
import pytest

from training import UserError
from training.data import load
from training.data.counters import is_counter

ROW_COUNT = 400
COUNTER = np.arange(ROW_COUNT)
RNG = np.random.default_rng(0)
LENGTHS = np.random.default_rng(3).normal(size=ROW_COUNT)


@pytest.fixture
def find_id_columns(tmp_path):
    def write_and_load(copy_count=1, **columns):
        labels = np.repeat(["a", "b"], ROW_COUNT // 2)
        pd.concat([pd.DataFrame({**columns, "y": labels})] * copy_count).to_csv(
            tmp_path / "a.csv", index=False
        )
        return load(tmp_path / "a.csv", label="y").schema.id_columns

    return write_and_load


COUNTERS = {
    "consecutive": COUNTER + 1,
    "descending": COUNTER[::-1],
    "shuffled": np.random.default_rng(1).permutation(COUNTER),
    "thousands separators": [f"{number:,}" for number in COUNTER + 900],
    "step of ten": 10 * COUNTER + 5000,
    "repeated rows": np.sort(np.r_[COUNTER[:-8], COUNTER[::50]]),
    "deleted rows": np.sort(RNG.choice(4 * ROW_COUNT, ROW_COUNT, replace=False)),
    "one block per class": COUNTER + 100_000 * (COUNTER < 200),
    "pairs of rows": COUNTER // 2,
    "many repeats": np.sort(np.r_[COUNTER[:-80], COUNTER[:320:4]]),
    "large steps": np.random.default_rng(2).integers(1, 1000, ROW_COUNT).cumsum(),
    "restart in each block": np.r_[COUNTER[:280], COUNTER[:120]],
    "beyond float64": COUNTER + 10**17,
    "step of a half": COUNTER / 2,
    "rounded step with gaps": np.round((COUNTER + COUNTER // 30) / 7, 2),
    "scaled to the unit interval": np.linspace(0, 1, ROW_COUNT, dtype="float32"),
    "shuffled tenths": np.random.default_rng(1).permutation(COUNTER) * 0.1,
    "missing values": np.where(COUNTER % 50, COUNTER, np.nan),
}
MEASUREMENTS = {
    "ages": np.sort(RNG.integers(18, 90, ROW_COUNT)),
    "weights": np.sort(RNG.normal(4000, 800, ROW_COUNT).round()),
    "prices": np.sort(RNG.lognormal(12, 1, ROW_COUNT).round()),
    "lengths": np.sort(RNG.normal(size=ROW_COUNT)),
    "rounded lengths": np.sort(LENGTHS).round(2),
    "uniform lengths": np.sort(np.random.default_rng(4).uniform(10, 20, ROW_COUNT)).round(3),
    "constant": np.ones(ROW_COUNT),
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_counter_of_any_name_is_an_identifier(find_id_columns, kind):
    assert find_id_columns(specimen=COUNTERS[kind], x=COUNTER % 7) == ("specimen",)


@pytest.mark.parametrize("kind", MEASUREMENTS)
def test_measurement_is_a_feature_in_any_order(find_id_columns, kind):
    values = MEASUREMENTS[kind]
    assert find_id_columns(value=values, other=values[COUNTER * 7 % ROW_COUNT], x=LENGTHS) == ()


@pytest.mark.parametrize("kind", ["consecutive", "shuffled", "deleted rows", "step of a half"])
def test_counter_in_an_array_is_ignored(kind):
    x = np.c_[MEASUREMENTS["weights"], COUNTERS[kind], MEASUREMENTS["rounded lengths"]]
    dataset = load((np.tile(x, (2, 1)), np.tile(COUNTER // 200, 2)))
    assert dataset.schema.ignored_inputs == (1,)
    assert dataset.train.x.any(axis=0).tolist() == [True, False, True]


def test_column_options_of_an_array_are_indices():
    data = np.c_[COUNTER, LENGTHS, COUNTER % 7], COUNTER % 2
    assert load(data, keep_columns=[0], exclude_columns=[2]).schema.ignored_inputs == (2,)
    with pytest.raises(UserError, match=r"indices 0 to 2\. Received: column='id'"):
        load(data, exclude_columns=["id"])


def test_quantile_transformed_feature_is_kept(find_id_columns):
    ranks = LENGTHS.argsort().argsort() / (ROW_COUNT - 1)
    assert find_id_columns(quantile=ranks, x=COUNTER % 7) == ()


def test_counter_is_found_among_copied_rows(find_id_columns):
    assert find_id_columns(copy_count=3, specimen=COUNTER, x=COUNTER % 7) == ("specimen",)


def test_column_options_override_the_detection():
    frame = pd.DataFrame({"Row No": COUNTER, "a": COUNTER % 7, "b": COUNTER % 3, "y": COUNTER % 2})
    assert "'Row No'" in " ".join(load(frame, label="y").notes)
    schema = load(frame, label="y", keep_columns=["row_no"], exclude_columns="A").schema
    assert [column.name for column in schema.columns] == ["Row No", "b"]
    for options, message in (
        ({"exclude_columns": ["c"]}, "no column 'c'"),
        ({"keep_columns": ["a"], "exclude_columns": ["a"]}, "--keep-columns names 'a'"),
        ({"keep_columns": ["y"]}, "--keep-columns names 'y'"),
    ):
        with pytest.raises(UserError, match=message):
            load(frame, label="y", **options)


@pytest.mark.parametrize("name", ["id", "sample_no", "case_idx"])
def test_named_identifier_may_be_unordered_and_repeat(find_id_columns, name):
    values = np.r_[COUNTER[:-1] * 7 % ROW_COUNT, 0]
    assert find_id_columns(**{name: values}, x=COUNTER % 7) == (name,)


def test_counter_is_kept_if_it_is_the_only_feature(find_id_columns):
    assert find_id_columns(id=COUNTER, year=1600 + COUNTER) == ("id",)


@pytest.mark.parametrize("row_count", [30, 1000])
@pytest.mark.parametrize("level_count", [50, 1000, 10**6])
def test_sorted_uniform_measurement_is_rarely_a_counter(row_count, level_count):
    samples = np.random.default_rng(0).integers(0, level_count, (200, row_count))
    assert np.mean([is_counter(values) for values in np.sort(samples)]) <= 0.01


def test_identifier_of_many_small_groups_is_dropped(find_id_columns):
    columns = {"patient_id": COUNTER // 5, "store_id": COUNTER % 20, "x": LENGTHS}
    assert find_id_columns(**columns) == ("patient_id",)


def test_schema_stores_no_rare_value_of_a_text_column():
    contacts = [f"person{index // 3}@example.org" for index in COUNTER]
    cities = np.where(COUNTER % 2, "paris", contacts)
    frame = pd.DataFrame({"contact": contacts, "city": cities, "x": LENGTHS, "y": COUNTER % 2})
    schema = load(frame, label="y").schema
    assert [column.vocabulary for column in schema.columns] == [("paris",), None]
    assert "example.org" not in schema.to_json()
