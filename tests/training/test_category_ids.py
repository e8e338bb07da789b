import json
import shutil

import pytest

import mtdetr
from tests.training.test_evaluation import Guesser


def test_a_file_with_no_info_and_any_category_ids_scores_the_same(shapes, tmp_path):
    file = shutil.copytree(shapes / "data", tmp_path / "data") / "val.json"
    expected = mtdetr.evaluate(file, Guesser(file, 0)).per_class
    content = json.loads(file.read_text())
    ids = dict(zip((category["id"] for category in content["categories"]), [9_000_000_000, 0, 7], strict=True))
    for category in content["categories"]:
        category["id"] = ids[category["id"]]
    for annotation in content["annotations"]:
        annotation["category_id"] = ids[annotation["category_id"]]
    file.write_text(json.dumps({key: content[key] for key in ("images", "annotations", "categories")}))
    assert mtdetr.evaluate(file, Guesser(file, 0)).per_class == pytest.approx(expected)
    assert min(expected.values()) == pytest.approx(100)
