import os
import shutil

import pytest
from PIL import Image

import mtdetr
from mtdetr.data.coco import read_coco
from mtdetr.data.corrections import Corrections
from mtdetr.pool.plans import Pick, store_plan
from mtdetr.pool.store import open_pool
from mtdetr.review.app import review
from tests.pool.pools import made_up_row, write_pool
from tests.review.rounds import boxes_by_name
from tests.tiny import TINY_TRAINING

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page(installed):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1000, "height": 640})
        page.set_default_timeout(120_000)
        page.add_init_script("localStorage.setItem('fiftyone-enterprise-tooltip-seen', 'true')")
        yield page
        browser.close()


def move_first_box(page, address, left):
    """Gives the server's answer to the App's saving of it."""
    page.goto(address)
    page.locator("[data-cy=looker]").first.click()
    page.locator("[data-cy=annotate]").click()
    page.locator("[data-cy^=annotate-label-]").first.click()
    with page.expect_response(lambda response: response.request.method == "PATCH") as saved:
        page.locator("[data-cy=modal] input.w-full").first.fill(str(left))
    return saved.value


def test_a_box_edited_in_the_app_is_in_the_next_trainings_data(fo, load, page, shapes, images, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 80), "grey").save(turned := images[0].with_name("turned.jpg"), exif=exif)
    pool = write_pool(tmp_path / "pool", [made_up_row(path) for path in (*images[:2], turned)])
    store_plan(open_pool(pool), [Pick(str(turned), "")])
    dataset, _ = load(pool)
    dataset.save_view("cats", dataset.filter_labels("labels", fo.ViewField("label") == "cat"))
    monkeypatch.setenv("FIFTYONE_PLUGINS_DIR", fo.config.plugins_dir)
    monkeypatch.setenv("HOME", str(tmp_path))
    with review(pool, port=0, open_browser=False, wait=False) as app:
        home = app.url.partition("?")[0]
        assert move_first_box(page, f"{home}?view=to-annotate", 0.5).ok
        shown = page.locator("[data-cy=lighter-sample-image]")
        assert shown.evaluate("image => [image.naturalWidth, image.naturalHeight]") == [80, 40]
        page.locator(".react-draggable").get_by_text("task_alt").click()
        page.get_by_text("Marked 1 image reviewed").wait_for()
        with page.expect_response(lambda response: "setSample" in (response.request.post_data or "")):
            page.mouse.click(5, 300)  # The server would open the image again in the next page.

        # Left alone, the App would replace this image's boxes by the one that the view shows.
        assert move_first_box(page, f"{home}?view=cats", 0.5).status == 403
        page.close()

    sources = [shapes / "data", f"fiftyone:{app.dataset}"]
    run = mtdetr.train(sources, steps=1, out=tmp_path / "run", settings=TINY_TRAINING)
    learned = boxes_by_name(read_coco(run.path / "labelled.json"))
    assert (len(learned), learned["turned.jpg"]) == (25, [("$dog <b>", [40, 10, 60, 40]), ("cat", [8, 4, 24, 20])])
    assert run.corrections == Corrections(images=1, kept=1, moved=1)
    assert dataset.count("labels.detections") == 6
