from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import mtdetr
from mtdetr.pool.plans import Pick, latest_plan, store_plan
from mtdetr.pool.store import open_pool
from tests.pool.pools import made_up_row, tiny_model, write_images, write_pool


def names(view):
    return [path[-6:-4] for path in view.values("path")]


def test_each_view_holds_its_images_and_the_plot_holds_all(fo, tmp_path):
    from mtdetr.review.preparing import prepare
    from mtdetr.review.workspace import address_of

    images = sorted(write_images(tmp_path / "images", 8).iterdir())
    vectors = np.eye(8)[[0, 1, 2, 3, 4, 5, 6, 5]]
    rows = [made_up_row(path, index / 8, vectors[index]) for index, path in enumerate(images)]
    for index, probs in ((1, [0.55, 0.4, 0.05]), (2, [0.1, 0.1, 0.8])):
        rows[index] = replace(rows[index], result=replace(rows[index].result, probs=np.float32([probs] * 3)))
    pool = open_pool(write_pool(tmp_path / "pool", rows))
    assert "?view=uncertain&" in address_of(prepare(pool)[0])
    store_plan(pool, [Pick(str(images[index]), f"reason {index}") for index in (4, 0, 3)])
    dataset, _ = prepare(pool)
    dataset.match({"path": str(images[0])}).tag_samples("reviewed")
    assert {name: names(dataset.load_saved_view(name)) for name in dataset.list_saved_views()} == {
        "to annotate": ["04", "03"],
        "uncertain": ["07", "06", "05", "04", "03", "02", "01"],
        "confused class pairs": ["01"],
        "nothing found": ["02"],
        "near-duplicates": ["05", "07"],
        "reviewed": ["00"],
    }
    assert "?view=to-annotate&" in address_of(dataset)
    assert dataset.count_values("confused") == {"$dog <b> / cat": 1}
    assert dataset.load_saved_view("to annotate").first().plan_reason == "reason 4"
    plot = dataset.load_brain_results("mtdetr_images")
    points = dict(zip(names(dataset.select(plot.sample_ids, ordered=True)), plot.points.tolist(), strict=True))
    assert points["05"] == pytest.approx(points["07"]) != points["00"] and len(points) == 8


def test_images_beyond_the_landmarks_land_among_their_like(fo, monkeypatch):
    from mtdetr.review import plot

    monkeypatch.setattr(plot, "LANDMARKS", 40)
    kinds = np.arange(300) % 3
    points = plot.laid_out((np.eye(16)[kinds] + np.random.default_rng(0).normal(0, 0.05, (300, 16))).astype("f4"))
    centres = np.stack([points[kinds == kind].mean(0) for kind in range(3)])
    assert (np.linalg.norm(points[:, None] - centres, axis=2).argmin(1) == kinds).all()


def test_the_plugins_operators_mark_plan_and_export(fo, load, images, tmp_path):
    from fiftyone.operators import execute_operator

    from mtdetr.review.server import install_plugin

    def run(name, **context):
        messages = execute_operator(f"@mtdetr/review/{name}", {"dataset": dataset} | context).executor.to_json()
        return next(each["params"] for each in messages["requests"] if each["operator_uri"] == "notify")

    install_plugin()
    pool = write_pool(tmp_path / "pool", [made_up_row(path, 0.5, np.eye(5)[n]) for n, path in enumerate(images)])
    dataset, _ = load(pool)
    export = {"params": {"format": "voc", "out": str(tmp_path / "out")}}
    assert run("export_reviewed", **export)["variant"] == "error"
    ids = dataset.values("id")
    assert run("mark_reviewed", selected=dataset.to_patches("labels").values("id"))["variant"] == "warning"
    run("mark_reviewed", selected=ids[:2])
    run("mark_reviewed", selected=ids[2:], current_sample=ids[4])
    assert names(dataset.load_saved_view("reviewed")) == ["00", "01", "04"]
    assert run("plan_next_batch", params={"budget": 1})["message"] == "Planned 1 image."
    planned = dataset.load_saved_view("to annotate").values("path")
    assert planned == [pick.path for pick in latest_plan(open_pool(pool))] and planned[0][-6:-4] in ("02", "03")
    assert "6 kept" in run("export_reviewed", **export)["message"]
    assert len(list(tmp_path.glob("out/Annotations/*.xml"))) == 3


def test_a_plan_leaves_out_what_is_reviewed_and_shows_in_the_open_dataset(load, images, tmp_path):
    pool = write_pool(tmp_path / "pool", [made_up_row(path, 0.5, np.eye(5)[n]) for n, path in enumerate(images)])
    dataset, _ = load(pool)
    dataset.limit(3).tag_samples("reviewed")
    planned = [pick.path for pick in mtdetr.plan(pool, budget=5)]
    assert sorted(planned) == list(map(str, images[3:]))
    assert dataset.load_saved_view("to annotate").values("path") == planned


def test_a_first_batch_is_annotated_with_named_classes_and_outlives_the_first_model(
    fo, load, images, tmp_path, monkeypatch
):
    from mtdetr.review import lookup
    from tests.review.rounds import retrained_pool

    monkeypatch.setattr(lookup, "is_survey", lambda manifest: manifest.fingerprint == "survey")
    survey = retrained_pool(tmp_path / "survey", images, thresholds=(1, 1))
    assert "classes" not in load(survey)[0].label_schemas["labels"]
    dataset, _ = load(survey, ["$dog <b>", "cat"])
    assert load(survey, ["cat", "bird"])[0].label_schemas["labels"]["classes"] == ["$dog <b>", "cat", "bird"]
    sample = dataset.first()
    sample.labels.detections.append(fo.Detection(label="cat", bounding_box=[0, 0, 0.5, 0.5]))
    sample.tags.append("reviewed")
    sample.save()
    with pytest.raises(mtdetr.UserError, match="no predictions"):
        mtdetr.labels(survey, out=tmp_path / "out")
    for pool, ids in ((survey, (1, 2, 3)), (retrained_pool(tmp_path / "first", images), (7, 90, 91))):
        assert load(pool)[0] is dataset
        read = mtdetr.read_dataset(mtdetr.labels(pool, out=tmp_path / "out", reviewed=True))
        assert (read.split("train").category_ids, read.corrections.added, read.corrections.deleted) == (ids, 1, 0)


def test_apply_model_sees_upright_pixels_and_passes_over_a_broken_file(fo, images, tmp_path):
    from mtdetr.review.wrapper import FiftyOneModel

    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(images[0]) as image:
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    images[1].write_text("broken")
    dataset, model = fo.Dataset(), tiny_model()
    dataset.add_images([str(images[0]), str(images[1]), str(tmp_path / "turned.png")])
    dataset.apply_model(FiftyOneModel(model), "found", batch_size=3, num_workers=0, confidence_thresh=0)
    upright, broken, turned = dataset.values("found.detections.bounding_box")
    expected = model.predict(images[0])[0].detections(0).boxes[:, :2] / (80, 40)
    assert broken is None and len(upright) == 20
    np.testing.assert_allclose(np.array(upright)[:, :2], expected, atol=1e-4)
    np.testing.assert_allclose(turned, upright, atol=1e-4)
