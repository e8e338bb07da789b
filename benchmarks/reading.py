"""How long a training set of COCO's size takes to read, and in how much memory, beside pycocotools.

python benchmarks/reading.py FOLDER [--images 118287]

FOLDER gets a generated data set if it has none: COCO's own layout and counts, with polygons that bring the label file
to COCO's 450 MB, and hard links to a few pictures. pycocotools only parses the file. mtdetr also finds every image and
reads its header. Each runs in a process of its own.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

from PIL import Image

BOXES_PER_IMAGE = 860_001 / 118_287
SIZES = [(640, 480), (640, 427), (480, 640), (500, 375)]
READERS = {
    "mtdetr": "from mtdetr import read_dataset; read_dataset(file)",
    "pycocotools": "from pycocotools.coco import COCO; COCO(file)",
}
MEASURE = """
import resource, sys
file = sys.argv[1]
{}
usage = resource.getrusage(resource.RUSAGE_SELF)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def generate(file: Path, count: int) -> None:
    draw = random.Random(0)
    folder = file.parents[1] / "train2017"
    folder.mkdir(parents=True, exist_ok=True)
    images = []
    for number in range(count):
        path, (width, height) = folder / f"{number:012}.jpg", SIZES[number % len(SIZES)]
        path.unlink(missing_ok=True)
        if number < len(SIZES):
            Image.effect_noise((width, height), 30).convert("RGB").save(path)
        else:
            path.hardlink_to(folder / images[number % len(SIZES)]["file_name"])
        images.append({"id": number, "file_name": path.name, "width": width, "height": height})
    outlines = [[round(draw.uniform(0, 375), 2) for _ in range(2 * draw.randint(5, 44))] for _ in range(1000)]
    polygons = [json.dumps([outline]) for outline in outlines]
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    file.parent.mkdir(exist_ok=True)
    with file.open("w") as stream:
        stream.write(json.dumps({"images": images, "categories": categories}).removesuffix("}") + ', "annotations": [')
        for number in range(round(count * BOXES_PER_IMAGE)):
            box = [round(draw.uniform(1, 185), 2) for _ in range(4)]
            stream.write(
                f'{"," * (number > 0)}{{"segmentation": {draw.choice(polygons)}, "area": {box[2] * box[3]}, '
                f'"iscrowd": 0, "image_id": {draw.randrange(count)}, "bbox": {box}, '
                f'"category_id": {draw.randint(1, 80)}, "id": {number}}}'
            )
        stream.write("]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=118_287)
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    options = parser.parse_args()

    file = options.folder / "annotations" / "instances_train2017.json"
    if not file.exists():
        generate(file, options.images)
    print(f"{file}: {file.stat().st_size / 1e6:.0f} MB\n| Reader | CPU seconds | Peak memory, MB |\n|---|---|---|")
    results = []
    for name in options.readers:
        output = subprocess.check_output([sys.executable, "-c", MEASURE.format(READERS[name]), file], text=True)
        seconds, memory = map(float, output.split()[-2:])
        results.append((seconds, memory))
        print(f"| {name} | {seconds:.1f} | {memory / 1e6:.0f} |")
    if len(results) == 2:
        print("| Ratio |", " | ".join(f"{ours / theirs:.2f}" for ours, theirs in zip(*results, strict=True)), "|")


if __name__ == "__main__":
    main()
