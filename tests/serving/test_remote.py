import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image

import mtdetr
from mtdetr.errors import ImageError, UserError
from mtdetr.runtimes import remote
from tests.serving.served import ask, metric, photo, until, watched_model
from tests.serving.test_server import announce_upload


def test_a_pool_labelled_through_a_server_is_the_pool_labelled_here(start, workdir):
    server, images = start(max_upload=0.05), Path("images")
    images.mkdir()
    for seed in range(5):
        (images / f"{seed}.png").write_bytes(photo(60 + 20 * seed, 60, seed))
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    (images / "turned.jpg").write_bytes(photo(kind="JPEG", exif=turned))
    (images / "bad.jpg").write_text("no picture")
    (images / "large.png").write_bytes(photo(200, 200))

    there = mtdetr.pseudolabel(images, server.url, "there")
    assert (there.labelled, there.failed, there.runtime) == (6, 2, "http")
    reasons = Path(there.failures_file).read_text()
    assert "not an image file" in reasons and "--max-upload of 0.05 MB" in reasons
    (images / "large.png").unlink()
    here = mtdetr.pseudolabel(images, server.model, "here")
    found, expected = (pd.read_parquet(pool.pool).sort_values("path", ignore_index=True) for pool in (there, here))
    pd.testing.assert_frame_equal(found[["path", "width", "height"]], expected[["path", "width", "height"]])
    for name in ("boxes", "probs"):
        np.testing.assert_allclose(*([np.stack(row) for row in rows[name]] for rows in (found, expected)), atol=1e-2)
    assert mtdetr.pseudolabel(images, server.model, "there").labelled == 0


def test_every_kind_of_source_works_and_a_bad_one_fails_alone(start, tmp_path):
    server, file, path = start(), photo(), tmp_path / "a.png"
    path.write_bytes(file)
    os.mkfifo(tmp_path / "pipe.png")
    good = [path, file, Image.open(path), np.asarray(Image.open(path))]
    bad = [tmp_path / "gone.png", tmp_path, tmp_path / "pipe.png", np.zeros((4, 4)), photo(seed=None)]
    # As a `Path`, in which form `evaluate` hands it on.
    outcomes = dict(mtdetr.load(Path(server.url)).stream(good + bad))
    assert [isinstance(outcomes[index], ImageError) for index in range(9)] == [False] * 4 + [True] * 5
    assert [outcomes[index].path for index in range(4)] == [str(path), None, None, None]
    for index in range(4):
        np.testing.assert_allclose(outcomes[index].boxes, server.model.predict(file)[0].boxes, atol=1e-2)


def test_eval_takes_a_server(start, shapes):
    model = watched_model()
    model.runtime.card = model.card.model_copy(update={"classes": ("circle", "square", "triangle")})
    labels = shapes / "data" / "val.json"
    there, here = (mtdetr.evaluate(labels, each) for each in (start(model).url, model))
    assert (there.images, there.ap50) == (8, pytest.approx(here.ap50))


def test_a_full_queue_is_waited_for(start):
    server = start(max_queue=1)
    with ThreadPoolExecutor(1) as client, announce_upload(server, 100) as blocker:
        until(lambda: metric(server, "mtdetr_queue") == 1)
        results = client.submit(mtdetr.load(server.url).predict, photo())
        until(lambda: b'status="503"' in ask(server, "/metrics").data)
        blocker.close()
        assert results.result()[0].width == 90


def test_rows_of_two_models_never_mix(start):
    first = start()
    model = mtdetr.load(first.url)
    first.stop()
    start(watched_model(seed=1), port=urlsplit(first.url).port)
    with pytest.raises(UserError, match="another model"):
        model.predict(photo())


def test_a_server_that_has_gone_stops_the_work_and_fails_no_image(start, monkeypatch):
    monkeypatch.setattr(remote, "RETRIES", remote.RETRIES.new(backoff_factor=0))
    server = start()
    model = mtdetr.load(server.url)
    server.stop()
    for attempt in (lambda: list(model.stream([photo()])), lambda: mtdetr.load(server.url)):
        with pytest.raises(UserError, match=r"^Can't reach .*refused\n.*$"):
            attempt()


def test_the_token_comes_from_the_environment(start, monkeypatch):
    server = start(token="sesame")
    with pytest.raises(UserError, match="Set MTDETR_TOKEN"):
        mtdetr.load(server.url)
    with pytest.raises(UserError, match="none in its address") as refusal:
        mtdetr.load(server.url.replace("//", "//me:sesame@"))
    assert "sesame" not in str(refusal.value)
    monkeypatch.setenv("MTDETR_TOKEN", "sesame")
    assert mtdetr.load(server.url + "/").card == server.model.card


def test_another_kind_of_server_is_named_and_its_redirect_is_not_followed():
    class Redirecting(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(307)
            self.send_header("Location", f"http://127.0.0.1:{bait.getsockname()[1]}/")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Redirecting) as other, socket.create_server(("127.0.0.1", 0)) as bait:
        threading.Thread(target=other.handle_request).start()
        with pytest.raises(UserError, match=r"does not answer as `mtdetr serve` does \(HTTP 307\)"):
            mtdetr.load(f"http://127.0.0.1:{other.server_port}")


def test_what_a_server_cannot_be_used_for(start):
    url = start().url
    with pytest.raises(UserError, match="keeps its runtime"):
        mtdetr.load(url, runtime="onnx")
    with pytest.raises(UserError, match="a server already"):
        start(url)
