import pytest

from mtdetr.data.dataset import read_dataset
from mtdetr.errors import UserError
from mtdetr.settings import read_settings


def test_an_address_in_a_config_file_is_not_taken_for_a_relative_path(tmp_path):
    (tmp_path / "run.yaml").write_text("unlabeled: [s3://bucket/pool, pool]")
    assert read_settings(tmp_path / "run.yaml")["unlabeled"] == ["s3://bucket/pool", str(tmp_path / "pool")]


def test_labels_at_an_address_are_refused_by_that_name():
    with pytest.raises(UserError, match="Copy s3://bucket/labels here"):
        read_dataset("s3://bucket/labels")
