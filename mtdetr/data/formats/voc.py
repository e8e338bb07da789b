"""Reads Pascal VOC: an XML file for each image, with corners in pixels."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lxml import etree

from mtdetr.data.formats.collector import EMPTY, OUTLINE, Box, Collector
from mtdetr.data.formats.layout import Layout, with_images
from mtdetr.data.formats.pairs import Kind, Pair
from mtdetr.data.formats.turning import around_rotated
from mtdetr.data.labels import Fault, LabelSet

CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Annotation(NamedTuple):
    filename: str
    size: tuple[float | None, float | None]
    boxes: list[Box]
    has_rotation: bool


class NotVocError(Exception):
    pass


def _children(element: Any) -> dict[str, Any]:
    """By tag. Only the first level: a person's head and hands are parts with names and boxes of their own."""
    children = [] if element is None else element.iterchildren(etree.Element, reversed=True)
    return {_tag(child): child for child in children}


def _tag(element: Any) -> str:
    return element.tag.rpartition("}")[2].lower()


def _text(children: dict[str, Any], tag: str) -> str:
    return (children[tag].text or "").strip() if tag in children else ""


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


def _rotation(element: Any) -> float:
    """In degrees, from the attributes that CVAT gives an object."""
    return _number(element.findtext("attributes/attribute[name='rotation']/value", "0")) or 0


def _box(element: Any, degrees: float) -> Box:
    fields = _children(element)
    name, edges = _text(fields, "name"), _children(fields.get("bndbox"))
    texts = [_text(edges, corner) for corner in CORNERS]
    corners = [number for number in map(_number, texts) if number is not None]
    ignored = any(_text(fields, flag).lower() in ("1", "1.0", "true", "yes") for flag in ("difficult", "iscrowd"))
    written = f"{name} [{', '.join(texts)}]" if edges else f"{name}, with no <bndbox>,"
    if len(corners) != len(CORNERS):
        return name, None, ignored, written
    return name, around_rotated(corners, degrees) if degrees else corners, ignored, written


def _parse(file: Path) -> Annotation:
    # Entities could pull in other files, or swell without end.
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(file.read_bytes().lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise NotVocError(f"it is not well-formed XML ({error.msg})") from None
    except OSError as error:
        raise NotVocError(f"it can't be read ({error.strerror})") from None
    if _tag(root) != "annotation":
        raise NotVocError(f"it is not Pascal VOC, as it starts with <{_tag(root)}> and not <annotation>")
    fields = _children(root)
    size = _children(fields.get("size"))
    # Some scripts wrap the objects in <objects>.
    holders = [root, *([fields["objects"]] if "objects" in fields else [])]
    objects = [child for holder in holders for child in holder.iterchildren(etree.Element) if _tag(child) == "object"]
    stated = _number(_text(size, "width")), _number(_text(size, "height"))
    rotations = list(map(_rotation, objects))
    return Annotation(_text(fields, "filename"), stated, list(map(_box, objects, rotations)), any(rotations))


def _parsed(file: Path) -> Annotation | NotVocError:
    try:
        return _parse(file)
    except NotVocError as error:
        return error


def problem_with(file: Path) -> str:
    """Why it can't be read as VOC, or nothing."""
    return str(outcome) if isinstance(outcome := _parsed(file), NotVocError) else ""


def is_voc(file: Path) -> bool:
    return not problem_with(file)


def _image_named(file: Path) -> str:
    return annotation.filename if isinstance(annotation := _parsed(file), Annotation) else ""


KIND = Kind(".xml", "annotations", is_voc, _image_named)


def _read_split(pairs: list[Pair], parsed: dict[Path, Annotation | NotVocError], collector: Collector) -> None:
    usable = []
    for pair in pairs:
        if pair.image and not pair.label:
            reason = "it has no XML file, which in VOC means that it is not labelled, so it is left out"
            collector.skip(pair.image, reason, Fault.UNLABELLED)
        elif pair.label and isinstance(parsed[pair.label], NotVocError):
            collector.skip(pair.label, f"{parsed[pair.label]}, so its image is left out", Fault.UNUSABLE_FILE)
        else:
            usable.append(pair)
    for pair, path, size in with_images(usable, collector):
        assert pair.label is not None
        annotation = parsed[pair.label]
        assert isinstance(annotation, Annotation)
        boxes = [box for box in annotation.boxes if box[0]]
        for *_, written in (box for box in annotation.boxes if not box[0]):
            collector.skip(pair.label, f"the box{written} has no class name", Fault.UNKNOWN_CLASS)
        if not annotation.boxes:
            collector.note(EMPTY, path)
        elif not boxes:
            collector.skip(pair.label, "none of its objects has a name, so the image is left out", Fault.UNUSABLE_FILE)
            continue
        if annotation.has_rotation:
            collector.note(OUTLINE, path)
        collector.add(path, size, annotation.size, boxes, pair.label)


def read_voc(layout: Layout, source: Path) -> dict[str, LabelSet]:
    """VOC has no ids. Classes are numbered from 1 in alphabetical order, as the benchmark's own are."""
    parsed = {pair.label: _parsed(pair.label) for pairs in layout.splits.values() for pair in pairs if pair.label}
    names = {box[0] for annotation in parsed.values() if isinstance(annotation, Annotation) for box in annotation.boxes}
    splits = {}
    for split, pairs in layout.splits.items():
        collector = Collector(dict(enumerate(sorted(names - {""}), 1)))
        _read_split(pairs, parsed, collector)
        splits[split] = collector.finish(source)
    return splits
