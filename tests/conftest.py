import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from mtdetr.data.synthetic import write_shapes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # `plan` looks for reviewed images, which must not lead it to the developer's own database.
    os.environ.pop("FIFTYONE_DATABASE_URI", None)
    os.environ["FIFTYONE_DATABASE_DIR"] = os.devnull
    # Workers, and the programs that they start, inherit this. Threads that compete for cores slow torch tenfold.
    if config.option.numprocesses:
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def shared_data():
    """Real data sets, kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the data sets in ../shared/data")
    return folder


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty current folder, for commands that look in ./runs and ./pools."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Generated data that tests only read: data/train.json, data/val.json and unlabeled/."""
    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder, labelled=24, validation=8, unlabelled=12)
    return folder
