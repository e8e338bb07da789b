import json
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from mtdetr.errors import UserError
from mtdetr.files import sole_writer
from mtdetr.pool import writer
from mtdetr.pool.labelling import pseudolabel
from mtdetr.pool.store import newest_pool, open_pool
from mtdetr.runtimes.model import Model
from tests.pool.pools import names, tiny_model, write_image


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def altered(model, change):
    class Runtime:
        name, device, card, calls = "altered", model.runtime.device, model.card, 0

        def __call__(self, images):
            self.calls += 1
            outputs = model.runtime(images)
            change(self.calls, outputs)
            return outputs

    return Model(Runtime())


def test_rows_hold_what_the_model_predicts(images, model, tmp_path):
    write_image(images / "tall é.jpg", size=(30, 70))
    done = pseudolabel(images, model, tmp_path / "pool")
    assert (done.labelled, done.unchanged, done.failed, done.runtime) == (7, 0, 0, "torch")
    for plain, row in zip(pq.read_table(done.pool).to_pylist(), open_pool(done).rows(), strict=True):
        expected = model.predict(plain["path"])[0]
        assert (plain["width"], plain["height"]) == (expected.width, expected.height)
        for column in ("boxes", "probs", "embedding"):
            np.testing.assert_allclose(plain[column], getattr(expected, column), atol=1e-3)
            np.testing.assert_array_equal(plain[column], getattr(row.result, column))
    manifest = json.loads((done.pool / "_manifest.json").read_text())
    assert manifest["category_ids"] == [10, 11, 12]
    assert manifest["fingerprint"] == model.card.fingerprint


def test_pandas_reads_the_folder(images, model, tmp_path):
    pandas = pytest.importorskip("pandas")
    table = pandas.read_parquet(pseudolabel(images, model, tmp_path / "pool").pool)
    assert len(table) == 6
    assert np.stack(table.probs[0]).shape == (20, 4)


def test_keep_stores_the_likeliest_objects_and_the_same_uncertainty(images, model, tmp_path):
    whole = open_pool(pseudolabel(images, model, tmp_path / "whole"))
    cut = open_pool(pseudolabel(images, model, tmp_path / "cut", keep=3))
    for full, kept in zip(whole.rows(), cut.rows(), strict=True):
        best = np.argsort(full.result.probs[:, -1])[:3]
        np.testing.assert_array_equal(kept.result.probs, full.result.probs[best])
        np.testing.assert_array_equal(kept.result.boxes, full.result.boxes[best])
        assert kept.uncertainty == full.uncertainty


@pytest.mark.parametrize("part_bytes", [1, 2**20])
def test_again_labels_only_new_changed_and_failed_images(images, model, tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr(writer, "BYTES_PER_PART", part_bytes)
    (images / "broken.png").write_text("not yet")
    first = pseudolabel(images, model, tmp_path / "pool")
    assert (first.labelled, first.failed) == (6, 1)
    assert json.loads(first.failures_file.read_text()) == [
        {"path": str(images / "broken.png"), "reason": "not an image file"}
    ]

    for name in ("broken.png", "new.png", "02.png"):
        write_image(images / name, size=(33, 44))
    second = pseudolabel(images, model, first)
    assert (second.labelled, second.unchanged, second.failed) == (3, 5, 0)
    assert names(second.pool) == sorted(path.name for path in images.iterdir())
    assert [row.result.width for row in open_pool(second).rows() if row.path.endswith("02.png")] == [33]
    assert open_pool(second).failures() == {}
    assert pseudolabel(images, model, first).labelled == 0


def test_an_image_that_is_gone_keeps_its_row_and_one_that_broke_loses_it(images, model, tmp_path):
    listing = tmp_path / "list.txt"
    listing.write_text("images/00.png\nimages/01.png\nimages/02.png\nimages/never.png")
    pseudolabel(listing, model, tmp_path / "pool")
    (images / "00.png").unlink()
    (images / "01.png").write_text("broken")
    done = pseudolabel(listing, model, tmp_path / "pool")
    assert names(done.pool) == ["00.png", "02.png"]
    assert [Path(path).name for path in open_pool(done).failures()] == ["01.png", "never.png"]


@pytest.mark.parametrize("output", range(3))
def test_output_that_is_not_finite_fails_that_image_only(images, model, tmp_path, output):
    poisoned = altered(model, lambda call, outputs: outputs[output][1].fill_(float("nan")))
    done = pseudolabel(images, poisoned, tmp_path / "pool", batch_size=6)
    assert len(names(done.pool)) == 5
    assert open_pool(done).failures() == {str(images / "01.png"): "the model's output is not finite"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_fails_that_image_only(images, model, tmp_path):
    odd = write_image(images / os.fsdecode(b"caf\xe9.png"))
    done = pseudolabel(images, model, tmp_path / "pool")
    assert done.labelled == 6
    assert "UTF-8" in open_pool(done).failures()[str(odd)]


def test_ctrl_c_saves_first(images, model, tmp_path):
    interrupted = altered(model, lambda call, outputs: call == 3 and signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        pseudolabel(images, interrupted, tmp_path / "pool", batch_size=2)
    assert len(names(tmp_path / "pool")) == 4
    assert pseudolabel(images, model, tmp_path / "pool").labelled == 2


def test_ctrl_c_just_after_a_part_is_written_repeats_no_row(images, model, tmp_path, monkeypatch):
    write = writer.PoolWriter._write

    def interrupted_once(*arguments):
        write(*arguments)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(writer, "BYTES_PER_PART", 1)
    monkeypatch.setattr(writer.PoolWriter, "_write", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        pseudolabel(images, model, tmp_path / "pool")
    assert names(tmp_path / "pool") == ["00.png", "01.png"]


def test_labelling_goes_on_while_a_part_is_being_written(images, model, tmp_path, monkeypatch):
    write, second_batch = writer.PoolWriter._write, threading.Event()
    monkeypatch.setattr(writer, "BYTES_PER_PART", 1)
    monkeypatch.setattr(writer.PoolWriter, "_write", lambda *given: second_batch.wait(10) and write(*given))
    watched = altered(model, lambda call, outputs: call == 2 and second_batch.set())
    assert len(names(pseudolabel(images, watched, tmp_path / "pool", batch_size=1).pool)) == 6


def test_the_manifest_says_where_the_model_last_came_from(images, model, model_file, tmp_path):
    for given, expected in [(model, None), (model_file, str(model_file)), (model, str(model_file))]:
        assert open_pool(pseudolabel(images, given, tmp_path / "pool")).manifest.model == expected


def test_another_model_or_keep_or_writer_is_refused(images, model, tmp_path):
    pool = pseudolabel(images, model, tmp_path / "pool").pool
    with sole_writer(pool):
        before = contents(pool)
        with pytest.raises(UserError, match="Another mtdetr command"):
            pseudolabel(images, model, pool)
        with pytest.raises(UserError, match=r"another model.*--out"):
            pseudolabel(images, tiny_model(seed=1), pool)
        with pytest.raises(UserError, match="with no --keep"):
            pseudolabel(images, model, pool, keep=5)
        assert contents(pool) == before


def test_a_folder_or_file_of_the_user_is_never_written_into(images, model):
    before = contents(images)
    for out in (images, images / "00.png"):
        with pytest.raises(UserError, match="neither a pool nor an empty folder"):
            pseudolabel(images, model, out)
    assert contents(images) == before


@pytest.mark.parametrize(
    "options", [{"keep": 0}, {"batch_size": 0}, {"device": "cpu"}, {"ray": True}, {"out": "gs://a/b"}]
)
def test_bad_options_leave_no_pool(images, model, workdir, options):
    with pytest.raises(UserError):
        pseudolabel(images, model, **options)
    assert not Path("pools").exists()


def test_each_source_and_model_has_its_own_default_pool(images, model, workdir):
    first = pseudolabel(images, model).pool
    namesake = write_image(workdir / "other" / "images" / "a.png").parent
    others = [pseudolabel(images, tiny_model(seed=1)).pool, pseudolabel(namesake, model).pool]
    assert {pool.parent for pool in (first, *others)} == {Path("pools")}
    assert len({first, *others}) == 3
    for pool in (first, *others):
        os.utime(pool / "_manifest.json", (0, 0))
    again = pseudolabel("images/", model)
    assert (again.pool, again.labelled, newest_pool()) == (first, 0, first)
