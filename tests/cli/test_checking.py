import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageColor

from mtdetr.console import say
from mtdetr.data.dataset import read_dataset
from mtdetr.data.drawing import TILE_SIDE, class_colour
from mtdetr.data.sheet import TITLE_HEIGHT
from mtdetr_cli.main import main
from tests.data.exports import IMAGE, ROW, picture, write

HOSTILE = "\x1b[2J\x1b]0;title\x07[red]\u202e"


@pytest.fixture
def check(workdir, capsys):
    def run(*arguments):
        assert main(["check", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("case", "images", "boxes", "ignored", "used", "declared", "skipped"),
    [
        ("coco-roboflow-dummy0", 2, 28, 0, 11, 13, 0),
        ("coco-cvat", 3, 16, 0, 4, 20, 0),
        ("coco-id-gaps-crowd", 2, 3, 1, 2, 3, 0),
        ("coco-labelstudio", 2, 13, 0, 3, 7, 0),
        ("coco-fiftyone-GENERATED", 3, 6, 0, 3, 3, 0),
        ("voc-zero-area-box", 2, 24, 0, 3, 3, 2),
        ("voc-difficult", 3, 16, 4, 4, 4, 0),
        ("voc-parts", 1, 2, 0, 2, 2, 1),
        ("voc-wrong-filename", 2, 4, 0, 1, 1, 0),
        ("yolo-roboflow-list-empty", 4, 23, 0, 4, 7, 1),
        ("yolo-polygons", 2, 3, 0, 3, 4, 0),
        ("yolo-labelstudio-no-yaml", 2, 5, 0, 4, 6, 0),
    ],
)
def test_real_exports(shared_data, check, case, images, boxes, ignored, used, declared, skipped):
    facts = check(shared_data / "formats" / case)
    assert (facts["format"], facts["images"], facts["boxes"]) == (case.split("-")[0], images, boxes)
    assert (sum(map(bool, facts["boxes_per_class"].values())), len(facts["classes"])) == (used, declared)
    assert (facts["ignored_boxes"], len(facts["skipped"])) == (ignored, skipped)


def test_the_sheet_has_the_box_where_the_label_puts_it(workdir, check):
    write(workdir, {"data/a.jpg": IMAGE, "data/a.txt": "0 0.5 0.5 0.5 0.5"})
    assert check()["sheet"] == "runs/check.jpg"
    with Image.open(check("--sheet", "sheet.png")["sheet"]) as sheet:
        rows, columns = np.nonzero((np.asarray(sheet) == ImageColor.getrgb(class_colour(0))).all(2))
    assert (columns.min(), columns.max()) == (TILE_SIDE / 4, TILE_SIDE * 3 / 4)
    assert rows.max() == TITLE_HEIGHT + TILE_SIDE / 2 * 3 / 4


def test_the_sheet_costs_no_image_and_no_result(workdir, check):
    write(workdir, {"data/a.jpg": IMAGE, "data/a.txt": ROW, "data/b.jpg": picture()[:-20], "data/b.txt": ROW})
    assert [item["path"][-5:] for item in check()["skipped"]] == ["b.jpg"]
    assert main(["check", "--sheet", "data/a.jpg"]) == 2
    assert (workdir / "data/a.jpg").read_bytes() == picture()
    (workdir / "runs").rename(workdir / "old")
    write(workdir, {"runs": "a file is in the way"})
    assert check()["sheet"] is None


def test_check_and_train_count_each_fault_and_name_even_the_rarest(workdir, capsys):
    write(workdir, {"data/a.jpg": IMAGE, "data/a.txt": "0 .5 .5 0 0\n" * 60, "data/b.jpg": IMAGE})
    write(workdir, {"data/z.jpg": IMAGE, "data/z.txt": f"{ROW}\n0 2 2 .1 .1"})
    main(["check"])
    read_dataset("data").split("train").mention_skipped()
    for printed in capsys.readouterr():
        assert "boxes with no area (60), boxes outside the image (1)" in printed
        assert "z.txt: the box on line 2" in printed
        assert f"(background): {workdir}/data/b.jpg" in printed


def test_names_stay_text_in_the_terminal(workdir, capsys):
    files = {f"{HOSTILE}.jpg": IMAGE, f"{HOSTILE}.txt": f"{ROW}\n0 .5 .5 0 0", "classes.txt": f"{HOSTILE}\nمی‌خ 猫"}
    write(workdir / "data", files)
    assert (main(["check"]), main(["check", f"{HOSTILE}-missing"])) == (0, 2)
    read_dataset("data").split("train").mention_skipped()
    say(HOSTILE)
    out, errors = capsys.readouterr()
    assert not set(out + errors) & set("\x1b\x07\u202e")
    assert (out.count(ascii(HOSTILE)[1:-1]), errors.count(ascii(HOSTILE)[1:-1])) == (2, 3)
    assert "猫" in out


def test_check_does_without_torch(workdir):
    write(workdir, {"data/a.jpg": IMAGE, "data/a.txt": ROW})
    script = "import sys; from mtdetr_cli.main import main; main(['check']); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("runs/check.jpg\nFalse\n")
