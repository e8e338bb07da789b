import pytest

from tests.pool.pools import tiny_model, write_images


@pytest.fixture(scope="session")
def model():
    return tiny_model()


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "images", 6)
