import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from mtdetr.errors import UserError
from mtdetr.pool.rows import uncertainty
from mtdetr.pool.store import default_folder, newest_pool, open_pool
from tests.pool.pools import made_up_row, write_pool


def edit_manifest(pool, **fields):
    path = pool / "_manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_version_1_opens():
    pool = open_pool(Path(__file__).parent / "version_1")
    (row,) = pool.rows()
    assert (row.path, row.uncertainty, row.result.width, row.result.height) == ("/images/a.png", 0.5, 80, 40)
    assert row.result.detections().names == ["$dog <b>", "cat"]
    assert row.result.detections().boxes.tolist() == [[20, 10, 40, 40], [8, 4, 24, 20]]
    assert pool.manifest.category_ids == (7, 90)


def test_a_newer_version_is_refused_by_name(tmp_path):
    edit_manifest(write_pool(tmp_path, []), format_version=2)
    for use in (open_pool, lambda pool: write_pool(pool, [])):
        with pytest.raises(UserError, match="format version 2"):
            use(tmp_path)


def test_writing_again_keeps_the_id_and_keys_of_later_releases(tmp_path):
    edit_manifest(write_pool(tmp_path, []), id="same", later=1)
    manifest = json.loads((write_pool(tmp_path, []) / "_manifest.json").read_text())
    assert (manifest["id"], manifest["later"]) == ("same", 1)


def test_damage_and_foreign_parts_are_named(tmp_path):
    pool = open_pool(write_pool(tmp_path, [made_up_row("/a.png")]))
    (part,) = pool.parts()
    pq.write_table(pq.read_table(part).replace_schema_metadata({"mtdetr.fingerprint": "other"}), part)
    with pytest.raises(UserError, match="does not come from this pool's model"):
        pool.count()
    os.truncate(part, 100)
    with pytest.raises(UserError, match=f"{part.name} is damaged"):
        pool.count()
    (tmp_path / "_manifest.json").write_text("[")
    with pytest.raises(UserError, match=r"_manifest\.json is damaged"):
        open_pool(tmp_path)


def test_a_part_with_a_damaged_page_is_named(tmp_path):
    pool = open_pool(write_pool(tmp_path, [made_up_row("/a.png")]))
    (part,) = pool.parts()
    with part.open("rb+") as file:
        file.seek(4)
        file.write(b"\xff" * 32)
    with pytest.raises(UserError, match=f"{part.name} is damaged"):
        list(pool.rows())


def test_the_default_folder_keeps_its_name_from_release_to_release():
    assert default_folder("s3://lab/день_1 (new)", "0123456789", 5) == Path("pools/день_1-new-2fc2ba-01234567-keep5")


def test_the_newest_pool_is_found_and_named(workdir, capsys):
    with pytest.raises(UserError, match="mtdetr pseudolabel"):
        newest_pool()
    os.utime(write_pool(Path("pools/old"), []) / "_manifest.json", (0, 0))
    write_pool(Path("pool"), [])
    assert open_pool().path == Path("pool")
    assert "Using the newest pool, pool." in capsys.readouterr().err
    shutil.rmtree("pool")
    assert newest_pool() == Path("pools/old")


def test_uncertainty_counts_doubt_about_class_and_presence_but_not_background():
    background, sure, which, whether = [0, 0, 1], [1, 0, 0], [0.5, 0.5, 0], [0.5, 0, 0.5]
    assert uncertainty(np.float32([sure] * 5 + [background] * 20)) == 0
    for queries in (20, 900):
        assert uncertainty(np.float32([which, whether] + [background] * queries)) == pytest.approx(0.2)
