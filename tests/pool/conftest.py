import pytest

from mtdetr.model.weights import save_detector
from tests.pool.pools import tiny_model, write_images
from tests.pool.s3_server import bucket, s3_server  # noqa: F401
from tests.tiny import tiny_detector


@pytest.fixture(scope="session")
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """The same weights as `model`."""
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_detector(tiny_detector(), path)
    return path


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "images", 6)
