import json
import signal
import subprocess
import sys
import time

import pytest

from mtdetr.data import images as decoding
from mtdetr.data.listing import find_images, list_images
from mtdetr.errors import ImageError, UserError
from mtdetr.pool import lease
from mtdetr.pool.labelling import pseudolabel
from mtdetr.pool.planning import plan
from mtdetr.pool.store import open_pool
from mtdetr.review.ports import free_port
from mtdetr.review.previews import file_to_show
from mtdetr.s3 import S3Path
from mtdetr_cli.main import main
from tests.pool.pools import assert_same_rows, names, write_image


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_PULSES", 0.5)
    monkeypatch.setattr(lease, "SECONDS_UNTIL_DEAD", 2)


def test_a_pool_on_s3_is_the_same_as_one_on_disk(bucket, images, model, model_file, tmp_path, capsys):
    write_image(images / "sub" / "猫 50%+#?.png", 9)
    source = bucket.upload(images, "in put")
    bucket.put("in put/broken.jpg", b"text")
    assert main(["pseudolabel", source + "/", "--model", str(model_file), "--out", bucket / "pool", "--json"]) == 0
    done = json.loads(capsys.readouterr().out)
    assert (done["pool"], done["labelled"], done["failed"]) == (bucket / "pool", 7, 1)

    local = pseudolabel(images, model, tmp_path / "local")
    copy = bucket.download("pool", tmp_path / "copy")
    assert sorted(path.name[:5] for path in copy.iterdir()) == ["_fail", "_mani", "part-"]
    assert_same_rows(copy, local)
    assert open_pool(bucket / "pool").failures() == {f"{source}/broken.jpg": "not an image file"}
    picks = [pick.path.replace(str(images), source) for pick in plan(local, budget=3)]
    assert [pick.path for pick in plan(bucket / "pool", budget=3)] == picks

    pool = open_pool(bucket / "pool")
    row = next(pool.rows())
    preview = file_to_show(pool.path, row)
    assert preview.is_relative_to(tmp_path) and decoding.upright_size(preview) == (80, 40)


def test_again_labels_what_has_changed_however_it_is_listed(bucket, images, model, tmp_path):
    source = bucket.upload(images, "images")
    first = pseudolabel(source, model, bucket / "pool")
    time.sleep(1)
    bucket.put("images/01.png", (images / "01.png").read_bytes())  # of the same size
    bucket.put("images/new.png", (images / "01.png").read_bytes())
    second = pseudolabel(source, model, first)
    assert (second.labelled, second.unchanged) == (2, 5)
    assert names(bucket.download("pool", tmp_path / "copy")) == [*sorted(p.name for p in images.iterdir()), "new.png"]

    bucket.put("lists/a.txt", f"../images/00.png\r\n{source}/01.png\n../images/gone.png\n{images}/02.png".encode())
    listed = pseudolabel(bucket / "lists/a.txt", model, first)
    assert (listed.labelled, listed.unchanged, listed.failed) == (1, 2, 1)
    assert open_pool(first).failures() == {f"{source}/gone.png": "No such object"}


def test_globs_match_as_on_disk(bucket, tmp_path):
    root = tmp_path / "in"
    for name in ("a.png", "._a.png", "x/b.PNG", "x/y/c.jpg", "x/.cache/d.png", "x2/e.png"):
        write_image(root / name)
    bucket.upload(root, "in")
    counts = {"": 4, "x": 2, "*.png": 1, "**": 4, "**/*.jpg": 1, "x*/*": 2, "**/y/*": 1, "x/.cache/*": 1, "a.png": 1}
    for pattern, count in counts.items():
        on_s3 = sorted(str(path).removeprefix(bucket / "in/") for path in find_images(bucket / f"in/{pattern}"))
        assert on_s3 == [path.relative_to(root).as_posix() for path in list_images(root / pattern)]
        assert len(on_s3) == count


def test_mistakes_are_named_and_write_nothing(bucket, images, model, monkeypatch):
    source = bucket.upload(images, "images")
    before = bucket.contents("images")
    for out in (source, f"{source}/00.png"):
        with pytest.raises(UserError, match="neither a pool nor an empty folder"):
            pseudolabel(source, model, out)
    assert bucket.contents("images") == before
    for missing in (bucket / "imag", "s3://no-such-bucket/images"):
        with pytest.raises(UserError, match="does not exist"):
            pseudolabel(missing, model, bucket / "pool")
    with pytest.raises(UserError, match="bucket's name"):
        pseudolabel(source, model, "s3://no-such-bucket/pool")
    monkeypatch.setattr(decoding, "MAX_BYTES", 10)
    with pytest.raises(ImageError, match="larger than"):
        decoding.read_image(f"{source}/00.png")


def test_an_outage_stops_the_work_and_is_not_blamed_on_the_image(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port(0)}")
    with pytest.raises(UserError, match="Can't reach s3://") as raised:
        decoding.read_image(bucket / "a.png")
    assert not isinstance(raised.value, ImageError)


HOLDER = """
import sys
from mtdetr.pool import lease
from mtdetr.s3 import S3Path

def upload_and_wait(path, content, write=S3Path.write_bytes):
    write(path, content)
    if path.name.endswith(".partial"):
        print("uploaded", flush=True)
        input()

lease.SECONDS_BETWEEN_PULSES = 0.5
S3Path.write_bytes = upload_and_wait
with lease.Lease(S3Path.parse(sys.argv[1])).held() as held:
    held.write("part-late.parquet", b"rows that the next writer labels too")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_a_live_writer_is_left_alone_and_a_silent_one_is_shut_out(
    bucket, images, model, tmp_path, quick_lease, monkeypatch, fate
):
    pool = pseudolabel(images / "00.png", model, bucket / "pool")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, str(pool.pool)], text=True, **pipes) as holder:
        try:
            assert holder.stdout.readline() == "uploaded\n"
            with monkeypatch.context() as patient, pytest.raises(UserError, match="Another mtdetr command"):
                patient.setattr(lease, "SECONDS_UNTIL_DEAD", 60)
                pseudolabel(images, model, pool)
            holder.send_signal(getattr(signal, fate))
            time.sleep(0.5)  # for a pulse that was on its way
            assert pseudolabel(images, model, pool).labelled == 5
            if fate == "SIGSTOP":
                holder.send_signal(signal.SIGCONT)
                assert "Another mtdetr command" in holder.communicate("\n")[1]
        finally:
            holder.kill()
    copy = bucket.download("pool", tmp_path / "copy")
    assert names(copy) == sorted(path.name for path in images.iterdir())
    assert not list(copy.glob(".*"))


def test_a_writer_that_is_shut_out_just_after_its_last_look_publishes_nothing(bucket, images, model, monkeypatch):
    pool = pseudolabel(images / "00.png", model, bucket / "pool")
    monkeypatch.setattr(lease, "SECONDS_UNTIL_DEAD", -1)

    def overtaken(upload, target):
        monkeypatch.setattr(S3Path, "replace", replace)
        pseudolabel(images, model, pool)
        replace(upload, target)

    replace = S3Path.replace
    monkeypatch.setattr(S3Path, "replace", overtaken)
    with lease.Lease(pool.pool).held() as held, pytest.raises(UserError, match="Another mtdetr command"):
        held.write("part-late.parquet", b"late")
    assert "part-late.parquet" not in bucket.contents("pool")
