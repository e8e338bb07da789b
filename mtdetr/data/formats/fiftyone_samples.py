"""Reads the reviewed images of a FiftyOne dataset: one that `mtdetr review` made, or any other."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from mtdetr.console import say
from mtdetr.data.corrections import Boxes, Corrections
from mtdetr.data.formats.collector import Box, Collector
from mtdetr.data.formats.fiftyone_schema import (
    IS_EDITED,
    LABELS,
    RECHECK,
    REVIEWED,
    boxes_in,
    declared_classes,
    is_same_image,
    numbered,
    own_record,
    stamp_text,
)
from mtdetr.data.formats.naming import SPLIT_ORDER, SPLITS
from mtdetr.data.images import Size
from mtdetr.data.labels import Fault, LabelSet, Skipped
from mtdetr.data.prefetch import MAX_THREADS, prefetch
from mtdetr.database import DATASET_PREFIX, Document, connected, samples_of
from mtdetr.errors import UserError
from mtdetr.files import write_bytes
from mtdetr.locations import Stamp, located
from mtdetr.text import counted

if TYPE_CHECKING:
    import fiftyone as fo

USUAL_FIELD = "ground_truth"

CHANGED = "it has changed since it was reviewed. Run `mtdetr pseudolabel` and `mtdetr review`, and mark it again"

Reviewed = tuple[dict[str, LabelSet], Corrections | None]
"""The splits, and for a dataset of ours what people did to the model's boxes."""


def _image_of(sample: Document) -> Path | Skipped:
    """A file on this machine with the picture that the boxes were drawn on."""
    image = located(sample.get("path") or sample["filepath"])
    if (stamp := Stamp.of(image)) is None:
        return Skipped(str(image), "the image was not found", Fault.MISSING_IMAGE)
    if sample.get("image_changed") or not is_same_image(sample, stamp_text(stamp)):
        return Skipped(str(image), CHANGED, Fault.CHANGED_IMAGE)
    if isinstance(image, Path):
        return image
    folder = hashlib.sha256(repr((str(image), *stamp)).encode()).hexdigest()[:24]
    if not (copy := user_cache_path("mtdetr") / "images" / folder / image.name).exists():
        try:
            write_bytes(copy, image.read_bytes())
        except PermissionError as error:
            return Skipped(str(image), f"it can't be read ({error.strerror})", Fault.BROKEN_IMAGE)
    return copy


def _corners(box: Document, size: Size) -> tuple[float, ...] | None:
    match box.get("bounding_box"):
        case [float(x) | int(x), float(y) | int(y), float(width) | int(width), float(height) | int(height)]:
            return x * size[0], y * size[1], (x + width) * size[0], (y + height) * size[1]
    return None


def _by_id(boxes: list[Document], size: Size) -> Boxes:
    return {str(box["_id"]): (box.get("label", ""), corners) for box in boxes if (corners := _corners(box, size))}


def _read_split(samples: list[Document], field: str, ids: Mapping[str, int]) -> tuple[LabelSet, Corrections]:
    collector, corrections = Collector({number: name for name, number in ids.items()}), Corrections()
    # Of two samples of one image, the one that was changed last counts.
    found: dict[Path, Document] = {}
    for sample, image in zip(samples, prefetch(_image_of, samples, MAX_THREADS, waits=True), strict=True):
        if isinstance(image, Skipped):
            collector.skip(image.path, image.reason, image.fault)
        elif not all(box.get("label") for box in boxes_in(sample, field)):
            collector.skip(image, "one of its boxes has no class, so the image is left out", Fault.UNKNOWN_CLASS)
        else:
            found[collector.absolute(image)] = sample
    paths = sorted(found)
    for path, size in zip(paths, collector.measure(paths), strict=True):
        if size:
            final = boxes_in(found[path], field)
            boxes: list[Box] = [
                (box["label"], _corners(box, size), _is_ignored(box), box.get("bounding_box")) for box in final
            ]
            collector.add(path, size, size, boxes, path)
            proposed = boxes_in(found[path], "proposed" if found[path].get("proposed") else "predictions")
            corrections += Corrections.between(_by_id(proposed, size), _by_id(final, size))
    return collector.finish(Path(field)), corrections


def _is_ignored(box: Document) -> bool:
    return any(box.get(flag) in (1, "1") for flag in ("iscrowd", "difficult"))


def read_samples(samples: Sequence[Document], field: str, declared: Mapping[str, int]) -> Reviewed:
    """A sample that is tagged as validation or test is in that split, and any other in `train`."""
    used = {box["label"] for sample in samples for box in boxes_in(sample, field) if box.get("label")}
    ids = numbered(declared, sorted(used))
    members = defaultdict(list)
    for sample in samples:
        named = [SPLITS[tag] for tag in map(str.lower, sample.get("tags") or []) if tag in SPLITS]
        members[max(named, key=SPLIT_ORDER.index, default="train")].append(sample)
    read = {split: _read_split(members[split], field, ids) for split in SPLIT_ORDER if split in members}
    return {split: labels for split, (labels, _) in read.items()}, sum((own for _, own in read.values()), Corrections())


def unmarked_work(dataset: "fo.Dataset") -> str:
    """Sentences on the work that is no truth yet, if any. In an open image, the App's own tag button tags the boxes."""
    edited = samples_of(dataset).count_documents({"tags": {"$nin": [REVIEWED, RECHECK]}, "$expr": IS_EDITED})
    partly = samples_of(dataset).count_documents({"tags": {"$eq": RECHECK, "$ne": REVIEWED}})
    reasons = {f"edits or tagged boxes but no {REVIEWED} mark": edited, f"the tag {RECHECK}, for a new class": partly}
    return "".join(f"{counted(count, 'image has', 'images have')} {why}. " for why, count in reasons.items() if count)


def _field_to_read(dataset: "fo.Dataset", named: str) -> str:
    import fiftyone as fo

    fields = list(dataset.get_field_schema(ftype=fo.EmbeddedDocumentField, embedded_doc_type=fo.Detections))
    usual = LABELS if own_record(dataset) else fields[0] if len(fields) == 1 else USUAL_FIELD
    if (named or usual) not in fields:
        raise UserError(
            f"The dataset {dataset.name} has no field of boxes called {named or usual}. Write "
            f"{DATASET_PREFIX}{dataset.name}#FIELD with one of these: {', '.join(fields) or 'it has none'}."
        )
    return named or usual


def read_fiftyone(source: str) -> Reviewed:
    """`source` is fiftyone:NAME, or fiftyone:NAME#FIELD."""
    with connected():
        import fiftyone as fo

        name, field = source.removeprefix(DATASET_PREFIX), ""
        if "#" in name and not fo.dataset_exists(name):
            name, _, field = name.rpartition("#")
        if not fo.dataset_exists(name):
            raise UserError(f"FiftyOne has no dataset {name}. It has: {', '.join(fo.list_datasets()[:10]) or 'none'}.")
        dataset = fo.load_dataset(name, reload=True)
        field, is_ours = _field_to_read(dataset, field), own_record(dataset) is not None
        if is_ours and (unmarked := unmarked_work(dataset)):
            say(f"{unmarked}Only marked images are read.")
        # In another's dataset, fields with the names of ours mean something else.
        wanted = None if is_ours else ["filepath", "tags", field]
        samples = list(samples_of(dataset).find({"tags": REVIEWED}, wanted).sort("last_modified_at"))
        if not samples:
            raise UserError(
                f"No image of the dataset {name} is marked reviewed, and only those count as truth. "
                f"Use Mark reviewed in `mtdetr review`, or give the samples the tag {REVIEWED}."
            )
        splits, corrections = read_samples(samples, field, declared_classes(dataset, field))
    return splits, corrections if is_ours else None
