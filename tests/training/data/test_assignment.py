"""No held-out example is one that the model, or an earlier generation of it, is trained on."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.training.data.files import read_all_examples
from training import UserError
from training.data import ArraySplit, Schema, load, stream
from training.data.images.content_hashes import hash_images, read_and_hash_images
from training.data.images.decoding import read_image
from training.data.split import SubsetSplit


def create_frame(row_count, seed=0):
    """Return rows that `key` identifies, with a random label of three imbalanced classes."""
    rng = np.random.default_rng(seed)
    jitter = np.random.default_rng([seed, 1]).random(row_count)  # A counter would be dropped.
    return pd.DataFrame(
        {
            "key": (rng.permutation(row_count) + 0.9 * jitter).astype("float32"),
            "noise": rng.normal(size=row_count),
            "y": rng.choice(list("abc"), row_count, p=(0.6, 0.3, 0.1)),
        }
    )


def get_keys(split):
    return set(split.x[:, 0].tolist())


def get_held_out_keys(dataset):
    return get_keys(dataset.test) | (get_keys(dataset.validation) if dataset.validation else set())


def reload_schema(dataset):
    return Schema.from_json(dataset.schema.to_json())


@pytest.mark.parametrize("seed", range(5))
def test_split_is_stratified_and_independent_of_row_order(seed):
    frame = create_frame(200 + 37 * seed, seed)
    dataset = load(frame, label="y", seed=seed)
    assert len(dataset.test) == round(0.2 * len(frame))
    assert np.abs(np.bincount(dataset.test.y) - 0.2 * frame.groupby("y").size()).max() < 1
    assert len(get_keys(dataset.train) | get_held_out_keys(dataset)) == len(frame)
    assert get_keys(load(frame[::-1], label="y", seed=seed).test) == get_keys(dataset.test)
    assert get_keys(load(frame, label="y", seed=seed + 1).test) != get_keys(dataset.test)


@pytest.mark.parametrize("copy_count", [2, 5, 20])
@pytest.mark.parametrize("is_table", [False, True])
def test_copies_stay_in_one_split_whatever_their_label_and_identifier(copy_count, is_table):
    frame = pd.concat([create_frame(100)] * copy_count, ignore_index=True)
    frame.loc[::7, "y"] = "a"
    table = frame.reset_index(), {"label": "y"}
    source, options = table if is_table else ((frame.iloc[:, :2].to_numpy(), frame.y), {})
    dataset = load(source, **options)
    assert get_keys(dataset.train).isdisjoint(get_held_out_keys(dataset))
    assert get_keys(dataset.validation).isdisjoint(get_keys(dataset.test))
    assert len(dataset.test) == pytest.approx(0.2 * len(frame), rel=0.15)


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_low_cardinality_table_has_every_row_in_training(is_one_hot):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(list("uvwx"), 1000) for name in "pqr"})
    y = frame.p == frame.q
    dataset = load((pd.get_dummies(frame) if is_one_hot else frame, y))
    assert len(dataset.test) == 200
    assert len(np.unique(dataset.train.x, axis=0)) == 64


@pytest.mark.parametrize("column_count", [1, 30])
def test_concatenated_copies_are_not_inherent_repeats(column_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 1)) if column_count == 1 else rng.integers(0, 2, (100, column_count))
    dataset = load((np.tile(x, (10, 1)), np.tile(rng.integers(0, 2, 100), 10)))
    assert set(map(bytes, dataset.train.x)).isdisjoint(map(bytes, dataset.test.x))


def test_rare_class_is_in_every_split():
    dataset = load(create_frame(204).assign(y=["a"] * 200 + ["b"] * 4), label="y")
    assert [split.y.sum() for split in (dataset.train, dataset.validation, dataset.test)] == [
        2,
        1,
        1,
    ]


@pytest.mark.parametrize("side", [300, 1100])
def test_large_jpeg_has_the_hash_and_the_input_of_its_other_decodings(tmp_path, side):
    pixels = np.random.default_rng(0).integers(0, 256, (11, 11, 3), "uint8")
    paths = np.array([str(tmp_path / name) for name in ("a.jpg", "b.jpg", "c.png", "other.jpg")])
    source = Image.fromarray(pixels).resize((side + 50, side))
    source.save(paths[0])
    source.save(paths[1], optimize=True)
    with Image.open(paths[0]) as image:
        image.save(paths[2], compress_level=0)
    source.rotate(180).save(paths[3])
    expected = hash_images(paths)
    assert (expected == hash_images(paths[:1])).tolist() == [True, True, True, False]
    for shape in ((16, 16, 3), (100, 100, 3), (300, 300, 1)):
        x, hashes = read_and_hash_images(paths, shape, None)
        np.testing.assert_array_equal(hashes, expected)
        np.testing.assert_array_equal(x, [read_image(path, shape, None) for path in paths])


def test_one_frequent_row_does_not_distort_the_split_sizes():
    frame = create_frame(300)
    frame = pd.concat([frame, *[frame[:1]] * 150])
    for seed in range(10):
        assert len(load(frame, label="y", seed=seed).test) == pytest.approx(90, rel=0.15)


@pytest.mark.parametrize("memory_limit_mb", ["0", "9"])
def test_identical_images_stay_in_one_split_in_any_format(tmp_path, monkeypatch, memory_limit_mb):
    monkeypatch.setenv(stream.MEMORY_LIMIT_VARIABLE, memory_limit_mb)
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (30, 6, 6), "uint8")):
        (directory := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        Image.fromarray(pixels).convert("RGB").save(directory / f"copy {index}.bmp")
    dataset = load(tmp_path)
    train, test = (
        {x.tobytes() for x in read_all_examples(s)[0]} for s in (dataset.train, dataset.test)
    )
    assert len(test) == 6
    assert train.isdisjoint(test)


def test_overlap_of_predefined_splits_is_reported():
    frame = create_frame(120)
    dataset = load({"train": frame[:100], "test": frame[90:]}, label="y", validation_split=0)
    assert dataset.test_overlap.tolist() == [True] * 10 + [False] * 20
    assert any("10 of 30 test examples" in note for note in dataset.notes)


def test_subset_of_a_streamed_split_has_the_selected_examples():
    mask = np.arange(30) % 11 < 3
    subset = SubsetSplit(ArraySplit(np.arange(30) * 2, np.arange(30)), mask)
    x, y = read_all_examples(subset)
    assert (len(subset), y.tolist()) == (9, [0, 1, 2, 11, 12, 13, 22, 23, 24])
    assert (x == 2 * y).all()


def test_group_stays_in_one_split_with_the_groups_that_share_its_rows():
    frame = create_frame(400)
    frame["patient"] = frame.key // 8
    frame = pd.concat([frame, frame[:10].assign(patient=range(100, 110))])
    dataset = load(frame, label="y", group_column="Patient")
    train, held_out = (
        set(frame.patient[frame.key.isin(keys)])
        for keys in (get_keys(dataset.train), get_held_out_keys(dataset))
    )
    assert train.isdisjoint(held_out)
    assert len(dataset.test) == pytest.approx(82, rel=0.2)
    assert [column.name for column in dataset.schema.columns] == ["key", "noise"]


def test_latest_rows_are_held_out():
    frame = create_frame(100)
    frame["day"] = (pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.key // 2, "D")).dt.strftime(
        "%d/%m/%Y"
    )
    dataset = load(frame, label="y", time_column="day")
    assert get_keys(dataset.test) == set(frame.key[frame.key >= 80])
    assert get_keys(dataset.validation) == set(frame.key[frame.key.between(72, 80)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_column": "nurse"}, "no column 'nurse'"),
        ({"group_column": "site"}, "too few examples.*values of 'site'"),
        ({"group_column": "y"}, "must differ from --label"),
        ({"group_column": "site", "format_version": 1}, "cannot use --group-column"),
        ({"time_column": "site"}, "dates or numbers"),
        ({"time_column": "day"}, "row 3, column 'day'"),
        ({"time_column": "day", "group_column": "site"}, "cannot be combined"),
    ],
)
def test_invalid_split_column_is_rejected(options, message):
    frame = create_frame(40).assign(site="north", day=[1, 2, None, 4] * 10, y=list("aabb") * 10)
    with pytest.raises(UserError, match=message):
        load(frame.assign(y=["a"] * 39 + ["b"]), label="y", **options)


@pytest.mark.parametrize("seed", range(20))
def test_no_generation_holds_out_an_example_that_an_earlier_one_trained_on(seed):
    """Each generation has other rows, labels, seed and split options."""
    rng, frame = np.random.default_rng(seed), create_frame(3000, seed)
    frame = frame.assign(patient=frame.key // 4, day=frame.key // 10)
    schema, trained_keys = None, set()
    for generation in range(3):
        rows = frame.sample(frac=rng.uniform(0.5, 1), random_state=rng)
        options = [{}, {}, {"group_column": "patient"}, {"time_column": "day"}][rng.integers(4)]
        source = {"train": rows[800:], "test": rows[:800]} if generation == seed % 5 else rows
        dataset = load(
            source,
            label="y",
            seed=generation,
            validation_split=rng.choice([0.2, 0.3]),
            model_schema=schema,
            **options,
        )
        trained_keys |= get_keys(dataset.train)
        assert trained_keys.isdisjoint(get_held_out_keys(dataset))
        schema = reload_schema(dataset)


def test_same_data_keeps_its_split_under_another_seed():
    first = load(create_frame(300), label="y")
    second = load(create_frame(300), seed=5, model_schema=reload_schema(first))
    assert second.fingerprint == first.fingerprint


def test_group_column_of_the_model_is_inherited():
    frame = create_frame(400)
    frame["patient"] = frame.key // 8
    first = load(frame[:300], label="y", group_column="patient")
    second = load(frame, model_schema=reload_schema(first))
    trained_patients = {key // 8 for key in get_keys(first.train) | get_keys(second.train)}
    assert trained_patients.isdisjoint(key // 8 for key in get_held_out_keys(second))
    with pytest.raises(UserError, match="no column 'patient'"):
        load(frame.drop(columns="patient"), model_schema=reload_schema(first))


def test_predefined_splits_may_grow_but_not_be_exchanged():
    frame = create_frame(400)
    first = load({"train": frame[:200], "test": frame[300:]}, label="y", validation_split=0)
    options = {"model_schema": reload_schema(first), "validation_split": 0}
    assert len(load({"train": frame[:250], "test": frame[300:]}, **options).test) == 100
    for source in ({"train": frame[300:], "test": frame[:200]}, frame[:200]):
        with pytest.raises(UserError, match="known not to have been trained on"):
            load(source, **options)


def test_classes_are_matched_to_the_outputs_of_the_model():
    frame = create_frame(300)
    schema = reload_schema(load(frame, label="y"))
    subset = load(frame[frame.y != "a"].replace("b", "B"), model_schema=schema)
    assert (subset.schema.class_names, set(subset.train.y)) == (("a", "b", "c"), {1, 2})
    assert load(frame.replace("a", "z"), model_schema=schema).schema.class_names == ("z", "b", "c")
    with pytest.raises(UserError, match=r"no output for the class.*'d'"):
        load(pd.concat([frame, frame[:9].assign(y="d")]), model_schema=schema)


def test_size_of_the_stored_split_does_not_grow_with_the_data():
    small, large = (load(create_frame(n), label="y").schema.to_json() for n in (100, 10_000))
    assert len(large) < len(small) + 50


@pytest.mark.parametrize("date_format", ["%Y-%m", "%m/%Y", "%b %Y"])
def test_time_column_may_hold_months(date_format):
    months = pd.date_range("2019-06-01", periods=20, freq="MS").repeat(10)
    frame = create_frame(200).assign(month=months.strftime(date_format), day=months)
    actual = load(frame.drop(columns="day"), label="y", time_column="month")
    expected = load(frame.drop(columns="month"), label="y", time_column="day")
    assert actual.fingerprint == expected.fingerprint
