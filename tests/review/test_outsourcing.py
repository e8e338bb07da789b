import sys

import pytest

import mtdetr
from mtdetr.data.corrections import Corrections
from mtdetr.errors import UserError
from mtdetr.pool.plans import Pick, store_plan
from mtdetr.pool.store import open_pool
from mtdetr.review.outsourcing import Received
from mtdetr.review.tools import TOOLS
from tests.review import tool_servers
from tests.review.rounds import boxes_by_name, retrained_pool, taken


@pytest.fixture
def planned(fo, load, pool, images, monkeypatch):
    """FiftyOne's default addresses are replaced by one that is no address, so that falling back to it fails."""
    credentials = {"cvat": {"username": "me", "password": "secret"}, "labelstudio": {"api_key": "secret"}}
    for tool, given in credentials.items():
        monkeypatch.setitem(
            fo.annotation_config.backends, tool, fo.annotation_config.backends[tool] | given | {"url": "-"}
        )
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    store_plan(open_pool(pool), [Pick(str(path), "") for path in images])
    return load(pool)[0]


def truth(dataset):
    read = mtdetr.read_dataset(f"fiftyone:{dataset.name}")
    return boxes_by_name(read.splits["train"]), read.corrections


def test_only_what_is_finished_in_cvat_comes_home(planned, load, pool, images, tmp_path):
    app = tool_servers.cvat()
    with tool_servers.serving(app) as url:
        sent = mtdetr.send(pool, to="cvat", url=f"{url}/")
        assert (sent.images, sent.url, len(app.shapes)) == (5, f"{url}/tasks/1", 10)
        with pytest.raises(UserError, match="No planned image is left"):
            mtdetr.send(pool, to="cvat", url=url)
        assert mtdetr.receive(pool) == Received(0, 5, [])
        assert taken(pool) == set(map(str, images))

        app.shapes[0]["points"], app.shapes[1]["rotation"] = [0, 0, 40, 20], 90
        app.shapes[1]["points"] = [10, 10, 30, 20]
        del app.shapes[2:4]
        app.completed, app.deleted_frames = {0, 1, 2, 3}, [3]
        edited_here = planned[str(images[2])]
        edited_here.labels.detections[0].label = "cat"
        edited_here.save()
        load(newer := retrained_pool(tmp_path / "second", images))
        assert mtdetr.receive(newer) == Received(2, 2, [str(images[2])])
    expected = {"00.png": [("$dog <b>", [0, 0, 40, 20]), ("cat", [15, 5, 25, 25])], "01.png": []}
    assert truth(planned) == (expected, Corrections(2, moved=2, deleted=2))
    assert planned.values("labels.detections.label")[2] == ["cat", "cat"]


def test_nobodys_boxes_are_dropped_on_the_way(planned, pool, images, capfd):
    undeclared = planned[str(images[0])]
    undeclared.labels.detections[0].label = "bird"
    undeclared.save()
    app = tool_servers.cvat()
    with tool_servers.serving(app) as url:
        mtdetr.send(pool, to="cvat", url=url)
        planned.match({"path": str(images[1])}).tag_samples("reviewed")
        app.shapes = [shape for shape in app.shapes if shape["frame"] != 1]
        first_of = {shape["frame"]: shape for shape in reversed(app.shapes)}
        first_of[2]["type"] = "ellipse"
        first_of[3] |= {"type": "polygon", "points": [8, 8, 40, 8, 40, 30]}
        app.completed = {0, 1, 2, 3}
        assert mtdetr.receive(pool) == Received(2, 2, [str(images[1])])
    assert "Not receiving 1 finished image" in capfd.readouterr().err
    boxes = truth(planned)[0]
    assert ([name for name, _ in boxes["00.png"]], len(boxes["01.png"])) == (["bird", "cat"], 2)
    assert dict(boxes["03.png"])["$dog <b>"] == pytest.approx([8, 8, 40, 30], abs=1)


@pytest.mark.parametrize("uploaded", [False, True])
def test_after_a_kill_the_images_can_be_received_or_sent_again(fo, planned, pool, monkeypatch, uploaded):
    from fiftyone.utils.cvat import CVATBackend

    def kill(*arguments, save=CVATBackend.save_run_results):
        if uploaded:
            save(*arguments)
        patch.setattr(fo.Dataset, "has_annotation_run", lambda *_: sys.exit())  # A dead process tidies nothing.
        sys.exit()

    app = tool_servers.cvat()
    with tool_servers.serving(app) as url:
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(CVATBackend, "save_run_results", staticmethod(kill))
            mtdetr.send(pool, to="cvat", url=url)
        if not uploaded:
            app.frames.clear()
            assert mtdetr.send(pool, to="cvat", url=url).images == 5
        app.completed = {0, 1}
        assert mtdetr.receive(pool) == Received(2, 3, [])
    assert len(planned.list_annotation_runs()) == 1


@pytest.mark.parametrize("limit", ["most_images", "most_bytes"])
def test_a_plan_beyond_the_servers_limit_goes_in_parts(planned, pool, images, monkeypatch, limit):
    three = 3 if limit == "most_images" else sum(path.stat().st_size for path in images[:3])
    monkeypatch.setattr(TOOLS["cvat"], limit, three)
    for count in (3, 2):
        with tool_servers.serving(tool_servers.cvat()) as url:
            assert mtdetr.send(pool, to="cvat", url=url).images == count


def test_only_what_is_submitted_in_label_studio_comes_home(planned, pool):
    pytest.importorskip("label_studio_sdk")
    app = tool_servers.label_studio()
    with tool_servers.serving(app) as url:
        assert mtdetr.send(pool, to="labelstudio", url=url).url == f"{url}/projects/1"
        kept, turned = app.tasks[0]["predictions"][0]["result"]
        turned["value"] |= {"x": 50, "y": 25, "width": 25, "height": 25, "rotation": 90}
        for task, annotation in zip(app.tasks, ({"result": [kept, turned]}, {}, {"was_cancelled": True}), strict=False):
            task["annotations"].append({"updated_at": "1", "result": []} | annotation)
        assert mtdetr.receive(pool) == Received(2, 3, [])
    expected = {"00.png": [("$dog <b>", [20, 10, 40, 40]), ("cat", [30, 10, 40, 30])], "01.png": []}
    assert truth(planned) == (expected, Corrections(2, kept=1, moved=1, deleted=2))


def test_a_refused_upload_leaves_nothing_behind(fo, planned, pool):
    with tool_servers.serving(tool_servers.cvat()) as url:
        for password, message in ((None, "Set FIFTYONE_CVAT_PASSWORD"), ("wrong", "failed: 401")):
            fo.annotation_config.backends["cvat"]["password"] = password
            with pytest.raises(UserError, match=message):
                mtdetr.send(pool, to="cvat", url=url)
    assert (planned.list_annotation_runs(), planned.count_sample_tags()) == ([], {})
    with pytest.raises(UserError, match="mtdetr send"):
        mtdetr.receive(pool)


@pytest.mark.parametrize("url", ["", "127.0.0.1", "http://me:secret@127.0.0.1"])
def test_the_address_must_be_spelled_out(tmp_path, url):
    with pytest.raises(UserError, match="--url must be"):
        mtdetr.send(tmp_path, to="cvat", url=url)
