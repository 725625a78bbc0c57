"""Three small runs, trained once for the tests of `evaluate` and `predict`."""

import pytest

import training
from tests.training.data.files import create_table_rows, write_image_directory, write_table

SETTINGS = {"epochs": 6, "batch_size": 8, "learning_rate": 0.02, "widths": (16,), "quiet": True}
SPECIES = ("=1+1", "Пингвин", "企鹅 $\\x$")


def train_run(dataset, **settings):
    return training.train(
        dataset=dataset, out=dataset.parent / "run", optimizer="adam", **SETTINGS, **settings
    )


@pytest.fixture(scope="session")
def table_run(tmp_path_factory):
    path = write_table(
        tmp_path_factory.mktemp("table") / "birds.csv", create_table_rows(90, SPECIES)
    )
    return train_run(path, label="species")


@pytest.fixture(scope="session")
def regression_run(tmp_path_factory):
    path = write_table(tmp_path_factory.mktemp("regression") / "birds.csv", create_table_rows(90))
    return train_run(path, label="mass")


@pytest.fixture(scope="session")
def image_run(tmp_path_factory):
    return train_run(
        write_image_directory(tmp_path_factory.mktemp("images") / "photos"), augment=True
    )
