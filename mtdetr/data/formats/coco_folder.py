"""Finds the COCO files in a folder, and which split each is."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mtdetr.data.coco import is_coco, load_coco, read_coco
from mtdetr.data.formats.naming import is_image, split_of
from mtdetr.data.formats.tree import listing
from mtdetr.data.labels import Fault, LabelSet, Note, Skipped
from mtdetr.errors import UserError

OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def top_files(folder: Path) -> list[Path]:
    """In the folder, or one folder down."""
    files = sorted(file for pattern in ("*.[jJ][sS][oO][nN]", "*/*.[jJ][sS][oO][nN]") for file in folder.glob(pattern))
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]


def read_coco_files(folder: Path, files: Iterable[Path], broken: list[UserError]) -> dict[str, LabelSet]:
    """Files that are not COCO are passed over. Those that are not even JSON are added to `broken`."""
    splits: dict[str, LabelSet] = {}
    sources: dict[str, Path] = {}
    files = [file for file in files if not file.name.startswith(OTHER_TASKS) and not file.is_dir()]
    for file in files:
        # CVAT and Datumaro put the tags of whole images beside the boxes.
        if file.name.startswith("labels_") and file.with_name(file.name.replace("labels", "instances", 1)) in files:
            continue
        try:
            content = load_coco(file)
        except UserError as error:
            broken.append(error)
            continue
        if is_coco(content):
            split = split_of(file.relative_to(folder))
            if sources.setdefault(split, file) != file:
                raise UserError(f"Both {sources[split]} and {file} look like the same split. Name the one to use.")
            splits[split] = read_coco(file, content)
    if "train" in splits:
        splits |= {
            name: _without_namesakes(labels, splits["train"]) for name, labels in splits.items() if name != "train"
        }
    return splits


def _without_namesakes(labels: LabelSet, train: LabelSet) -> LabelSet:
    """Splits often number their images alike, so one whose own images are missing can find those in train/."""
    boxes = {example.path: example.boxes for example in train.examples}
    wrong = {
        example.path
        for example in labels.examples
        if example.path in boxes
        and split_of("/".join(example.path.parts[-3:-1])) == "train"
        and sorted(example.boxes.tolist()) != sorted(boxes[example.path].tolist())
    }
    reason = "another split gives this training image other boxes, so it means an image of that name that was not found"
    return replace(
        labels,
        examples=[example for example in labels.examples if example.path not in wrong],
        skipped=labels.skipped + [Skipped(str(path), reason, Fault.MISSING_IMAGE) for path in sorted(wrong)],
    )


def unlisted_images(splits: Iterable[LabelSet]) -> list[Note]:
    """Those that lie among the listed ones."""
    known = defaultdict(set)
    skipped = set()
    for labels in splits:
        skipped |= {item.path for item in labels.skipped}
        for example in labels.examples:
            known[example.path.parts[:-1]].add(example.path.name)
    others = [
        Path(*folder, name)
        for folder, names in known.items()
        for name in listing(Path(*folder))[0]
        if name not in names and is_image(name)
    ]
    others = [path for path in others if str(path) not in skipped]
    return [Note("Images that the labels don't list are no part of a COCO data set", others)] if others else []
