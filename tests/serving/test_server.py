import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch

import mtdetr
from mtdetr.errors import UserError
from mtdetr.serving import guards
from tests.export.exported import exported_run
from tests.serving.served import ask, metric, photo, until, watched_model

WHITE = photo(seed=None)


def connect(server):
    address = urlsplit(server.url)
    return socket.create_connection((address.hostname, address.port), timeout=60)


def announce_upload(server, length):
    """Sends the headers and none of the body."""
    connection = connect(server)
    connection.sendall(f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
    return connection


def all_at_once(server, files):
    """Holds up the network until every file is waiting for it."""
    runtime, prepared = server.model.runtime, []
    prepare = server.model.prepare
    server.model.prepare = lambda file: (prepare(file), prepared.append(file))[0]
    runtime.free.clear()
    runtime.batches.clear()
    with ThreadPoolExecutor(len(files) + 1) as clients:
        clients.submit(ask, server, "/soft-labels", photo())
        until(lambda: runtime.batches)
        answers = [clients.submit(ask, server, "/soft-labels", file) for file in files]
        until(lambda: len(prepared) == len(files) + 1 and ask(server, "/health").status == 200)
        runtime.free.set()
        return [answer.result() for answer in answers]


def test_both_endpoints_give_what_the_model_gives(start):
    server, file = start(), photo()
    (expected,) = server.model.predict(file)
    soft = ask(server, "/soft-labels", file).json()
    assert (soft["width"], soft["height"], soft["classes"]) == (90, 60, ["cat", "dog", "bird"])
    for name in ("boxes", "probs", "embedding"):
        np.testing.assert_array_equal(np.array(soft[name], np.float32), getattr(expected, name))
    middle = float(np.median(expected.probs[:, :-1].max(1)))
    for query, found in (("", expected.detections()), (f"?threshold={middle}", expected.detections(middle))):
        detections = ask(server, f"/predict{query}", fields={"file": ("a.png", file)}).json()["detections"]
        assert [each["box"] for each in detections] == found.boxes.tolist()
        assert [(each["name"], each["category_id"]) for each in detections] == [
            (name, 10 + label) for name, label in zip(found.names, found.labels, strict=True)
        ]
    assert len(detections) == 10
    assert ask(server, "/predict?threshold=2", file).status == 422


def test_requests_share_batches_by_size_and_each_gets_its_own_answer(start):
    server = start(batch_size=4)
    files = [photo(*((60, 90) if seed % 4 == 0 else (90, 60)), seed=seed) for seed in range(8)]
    answers = all_at_once(server, files)
    assert sorted(server.model.runtime.batches[1:]) == [(2, 3, 96, 128), (2, 3, 128, 96), (4, 3, 96, 128)]
    for answer, expected in zip(answers, server.model.predict(files), strict=True):
        np.testing.assert_allclose(answer.json()["boxes"], expected.boxes, atol=1e-2)
    assert metric(server, "mtdetr_batch_size_sum") == metric(server, 'mtdetr_requests_total{status="200"}') == 9


def test_waiting_requests_are_shared_between_lanes_and_a_lone_one_gets_every_core(start):
    model = watched_model()
    model.runtime.lanes = 2
    server, files = start(model, batch_size=4), [photo(seed=seed) for seed in range(5)]
    answers = all_at_once(server, files)
    assert sorted(batch[0] for batch in model.runtime.batches) == [1, 2, 3]
    for answer, expected in zip(answers, model.predict(files), strict=True):
        np.testing.assert_allclose(answer.json()["boxes"], expected.boxes, atol=1e-2)


def test_an_engine_is_given_full_batches_though_a_lane_is_free(start):
    model = watched_model()
    model.runtime.lanes, model.runtime.batch_size = 2, 4
    all_at_once(start(model), [photo(seed=seed) for seed in range(4)])
    assert [batch[0] for batch in model.runtime.batches] == [1, 4]


def test_one_bad_image_fails_one_request(start):
    server = start()
    answers = all_at_once(server, [photo(seed=1), b"no picture", WHITE, photo()[:200], b"", photo(seed=2)])
    assert [answer.status for answer in answers] == [200, 400, 500, 400, 400, 200]
    assert answers[1].json() == {"detail": "not an image file"}
    assert b"secret" not in answers[2].data
    assert metric(server, "mtdetr_queue") == 0


def test_a_form_must_hold_one_file(start):
    server, form = start(), {"Content-Type": "multipart/form-data; boundary=edge"}
    assert ask(server, "/predict", b"no form", headers=form).status == 400
    assert ask(server, "/predict", fields={"a": ("a.png", photo()), "b": ("b.png", photo())}).status == 400
    assert metric(server, 'mtdetr_requests_total{status="400"}') == 2


def test_output_that_is_not_finite_is_an_error(start):
    server = start()
    with torch.no_grad():
        next(server.model.runtime._network.parameters()).fill_(torch.nan)
    assert ask(server, "/predict", photo()).status == 500


def test_health_tells_a_bad_image_from_a_broken_model(start):
    server = start()
    assert (ask(server, "/predict", WHITE).status, ask(server, "/health").status) == (500, 200)
    server.model.runtime.broken = True
    assert (ask(server, "/predict", photo()).status, ask(server, "/health").status) == (500, 503)
    server.model.runtime.broken = False
    assert ask(server, "/health").status == 200


def test_a_path_or_url_that_a_client_names_is_never_read(start, tmp_path):
    server, path = start(), tmp_path / "private.png"
    path.write_bytes(photo())
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for name in (str(path), path.as_uri(), f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"):
            assert ask(server, "/predict", name.encode()).status == 400
            assert ask(server, "/predict", json.dumps({"url": name, "path": name}).encode()).status == 400
            assert ask(server, "/predict", fields={"file": name}).status == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_large_upload_is_refused_before_it_is_sent(start):
    server = start(max_upload=0.02)
    with announce_upload(server, 20_001) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert ask(server, "/predict", iter([b"x" * 15_000] * 2)).status == 413
    assert ask(server, "/predict", photo()).status == 200


def test_a_full_queue_refuses_at_once_and_a_lost_client_frees_its_place(start):
    server = start(max_queue=2)
    with announce_upload(server, 100), announce_upload(server, 100):
        until(lambda: metric(server, "mtdetr_queue") == 2)
        refusal = ask(server, "/predict", photo())
        assert (refusal.status, refusal.headers["Retry-After"], ask(server, "/health").status) == (503, "1", 200)
    until(lambda: metric(server, "mtdetr_queue") == 0)
    assert ask(server, "/predict", photo()).status == 200


def test_a_stalled_upload_loses_its_place(start, monkeypatch):
    monkeypatch.setattr(guards, "UPLOAD_SECONDS", 0.1)
    with announce_upload(start(), 100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_with_a_token_only_health_and_the_schema_are_open(start):
    server = start(token="sesame")
    schema = ask(server, "/openapi.json").json()
    assert set(schema["paths"]) == {"/predict", "/soft-labels", "/model", "/metrics", "/health"}
    assert (ask(server, "/health").status, ask(server, "/docs").status) == (200, 404)
    for route in set(schema["paths"]) - {"/health"}:
        body = photo() if "post" in schema["paths"][route] else None
        offers = [{}, *({"Authorization": f"Bearer {token}"} for token in ("sesam", "sésame", "sesame"))]
        assert [ask(server, route, body, headers=offer).status for offer in offers] == [401, 401, 401, 200]


def test_without_a_token_it_is_local_only(start):
    server = start()
    assert urlsplit(server.url).hostname == "127.0.0.1"
    hosts = ("localhost:8000", "[::1]:8000", "cats.example", "127.0.0.1.example", "a_b!.example")
    assert [ask(server, "/model", headers={"Host": host}).status for host in hosts] == [200, 200, 403, 403, 403]


def test_without_a_token_a_page_from_elsewhere_cannot_post(start):
    server = start()
    origins = ("http://localhost:3000", "https://cats.example", "http://localhost.example", "null", "http://[")
    statuses = [ask(server, "/predict", photo(), headers={"Origin": origin}).status for origin in origins]
    assert statuses == [200, 403, 403, 403, 403]
    assert metric(server, "mtdetr_batch_size_sum") == 1


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "cats.example"])
def test_any_other_address_needs_a_token(start, host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", None)
    with pytest.raises(UserError, match="needs a token"):
        start(host=host, token="")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"port": 70_000}, "Can't listen"),
        ({"max_queue": 0}, "--max-queue"),
        ({"max_upload": float("nan")}, "--max-upload"),
        ({"batch_size": 0}, "batch size"),
        ({"token": "two words"}, "no spaces"),
        ({"device": "cpu"}, "keeps its runtime"),
    ],
)
def test_mistakes_are_named(start, options, message):
    with pytest.raises(UserError, match=message):
        start(**options)


def test_a_port_in_use_is_named_before_the_model_loads(start):
    with pytest.raises(UserError, match=r"Can't listen .* in use\. Choose"):
        mtdetr.serve("missing", port=urlsplit(start().url).port)


def test_stopping_answers_what_is_under_way(start):
    server = start(model := watched_model())
    model.runtime.free.clear()
    with ThreadPoolExecutor(2) as threads:
        answer = threads.submit(ask, server, "/predict", photo())
        until(lambda: metric(server, "mtdetr_queue") == 1)
        threads.submit(server.stop)
        until(lambda: not server._server.servers[0].is_serving())
        model.runtime.free.set()
        assert answer.result().status == 200


def test_the_command_serves_the_newest_run_until_it_is_told_to_stop(workdir, monkeypatch):
    monkeypatch.setenv("MTDETR_TOKEN", "sesame")
    exported_run(workdir / "runs" / "first")
    command = [sys.executable, "-m", "mtdetr_cli", "serve", "--port", "0", "--device", "cpu", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            started = json.loads(process.stdout.readline())
            assert mtdetr.load(started["url"]).predict(photo())[0].width == 90
        finally:
            process.send_signal(signal.SIGTERM)
        out, error = process.communicate()
    assert (process.returncode, out, started["runtime"]) == (0, "", "onnx")
    assert [line.split()[0] for line in error.splitlines()] == ["Using", "Running"]
