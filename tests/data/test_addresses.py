import pytest

from mtdetr.data.dataset import read_dataset
from mtdetr.errors import UserError
from mtdetr.locations import locate
from mtdetr.settings import read_settings


def test_an_address_in_a_config_file_is_not_taken_for_a_relative_path(tmp_path):
    (tmp_path / "run.yaml").write_text("unlabeled: [s3://bucket/pool, pool]")
    assert read_settings(tmp_path / "run.yaml")["unlabeled"] == ["s3://bucket/pool", str(tmp_path / "pool")]


def test_labels_at_an_address_are_refused_by_that_name():
    with pytest.raises(UserError, match="Copy s3://bucket/labels here"):
        read_dataset("s3://bucket/labels")


def test_credentials_in_an_address_are_refused_and_not_repeated():
    with pytest.raises(UserError, match="can't hold credentials") as refusal:
        locate("s3://KEY:hid/den@bucket/images")
    assert "hid" not in str(refusal.value)
    assert locate("s3://bucket/12:30/a@2x.png").name == "a@2x.png"
