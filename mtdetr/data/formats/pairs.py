"""Matches images with their label files, for the formats that have one file for each image."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from filecmp import cmp
from pathlib import Path

from mtdetr.data.formats.naming import (
    before_upload,
    contradict,
    essence,
    has_role,
    is_image,
    key_of,
    parts_of,
    split_of,
    suffix_of,
)
from mtdetr.data.formats.tree import Tree
from mtdetr.errors import UserError

MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")


@dataclass(frozen=True)
class Pair:
    folder: Path
    """Where the image is, or should be."""
    name: str
    """The image's, or what it was looked for by."""
    image: Path | None
    label: Path | None
    stray: bool = False
    """The image lies in a folder that no label file points to."""
    loose: bool = False
    """If it has no label file, it may have one elsewhere or under another name."""
    others: tuple[Path, ...] = ()
    """Further label files for this image."""


@dataclass(frozen=True)
class Kind:
    """What pairing needs to know of a format."""

    suffix: str
    usual_folder: str
    is_label: Callable[[Path], bool]
    """Tells a label file that has no image from a README or the like."""
    image_named: Callable[[Path], str] = lambda _: ""
    """The image that a label file names inside it."""


def _by_key(tree: Tree, wanted: Callable[[str], bool]) -> dict[Path, dict[str, list[str]]]:
    found: dict[Path, dict[str, list[str]]] = {}
    for folder, names in tree.files.items():
        for name in filter(wanted, names) if not folder.name.startswith(MASK_FOLDERS) else ():
            found.setdefault(folder, {}).setdefault(key_of(name), []).append(name)
    return found


def _related(labels: Path, images: Path) -> bool:
    """Annotations/xmls and images may go together, but not labels/day1 and images/day2."""
    if labels.parent == images.parent:
        return not contradict(split_of(labels.name), split_of(images.name))
    first, second = Counter(essence(labels.parts)), Counter(essence(images.parts))
    return first <= second or second <= first


def _homes(
    labels: dict[Path, dict[str, list[str]]], images: dict[Path, dict[str, list[str]]], preferred: Collection[Path]
) -> dict[Path, list[Path]]:
    """The image folders of each label folder, likeliest first. The names decide, and failing that the contents."""
    alike, holders = defaultdict(list), defaultdict(list)
    for folder, keys in images.items():
        alike[essence(folder.parts)].append(folder)
        for key in keys:
            holders[key].append(folder)

    def rank(source: Path, folder: Path) -> tuple[int, ...]:
        hits = len(labels[source].keys() & images[folder].keys())
        return hits > 0, folder in preferred, hits, len({*source.parts} & {*folder.parts}), has_role(folder.name)

    homes = {
        source: sorted(alike[essence(source.parts)], key=lambda folder: rank(source, folder), reverse=True)[:1]
        for source in labels
    }
    settled = {source for source, folders in homes.items() if folders and rank(source, folders[0])[0]}
    claimed = {folder for source in settled for folder in alike[essence(source.parts)]}
    for source in labels.keys() - settled:
        free = {folder for key in labels[source] for folder in holders[key]} - claimed
        related = sorted(folder for folder in free if _related(source, folder))
        homes[source] = sorted(related, key=lambda folder: rank(source, folder), reverse=True) or homes[source]
    return homes


def _precedence(source: Path, homes: list[Path], kind: Kind, named: Path | None) -> tuple[bool, ...]:
    """Among folders that hold labels for the same images."""
    is_alike = bool(homes) and essence(source.parts) == essence(homes[0].parts)
    own_parts = {part.lower() for part in source.parts if not homes or part not in homes[0].parts}
    return named is None or source.is_relative_to(named), is_alike, kind.usual_folder in own_parts, source in homes


def _second_key(label: Path, kind: Kind) -> str:
    """For a label file whose own name is no image's."""
    if (uploaded := before_upload(label.name)) != label.name:
        return key_of(uploaded)
    return key_of("".join(parts_of(kind.image_named(label))[-1:]))


def _refuse_rivals(images: Path, files: list[Path], precedence: dict[Path, tuple[bool, ...]]) -> None:
    """`files` are one image's label files, best first."""
    for other in files[1:]:
        best, rival = files[0].parent, other.parent
        if rival != best and precedence[rival] == precedence[best] and not cmp(files[0], other, shallow=False):
            raise UserError(
                f"{best} and {rival} hold different labels for the images in {images}. Name the one to use."
            )


def pair_up(tree: Tree, kind: Kind, preferred: Collection[Path] = (), named: Path | None = None) -> list[Pair]:
    """Every image of the tree, then every label file that has none.

    `preferred` image folders win over their copies, and label files within the folder `named` over all others.
    """
    images = _by_key(tree, is_image)
    labels = _by_key(tree, lambda name: suffix_of(name) == kind.suffix)
    homes = _homes(labels, images, preferred)
    matched: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    unmatched = []
    precedence = {source: _precedence(source, homes[source], kind, named) for source in labels}
    for source in sorted(labels, key=precedence.__getitem__, reverse=True):
        for key, names in labels[source].items():
            folder = next((folder for folder in homes[source] if key in images[folder]), None)
            if folder is None:
                unmatched += [source / name for name in names]
            else:
                matched[folder, key] += [source / name for name in names]

    orphans = []
    second_keys = {label: _second_key(label, kind) for label in filter(kind.is_label, unmatched)}
    claims = Counter((label.parent, key) for label, key in second_keys.items())
    for label, key in second_keys.items():
        folders = homes[label.parent] if claims[label.parent, key] == 1 else []
        folder = next((folder for folder in folders if key in images[folder] and (folder, key) not in matched), None)
        if folder is None:
            orphans.append(Pair([*homes[label.parent], label.parent][0], label.name, None, label))
        else:
            matched[folder, key].append(label)

    for (folder, _), files in matched.items():
        _refuse_rivals(folder, files, precedence)

    links = {(folder, files[0].parent) for (folder, _), files in matched.items()}
    used = {folder for folder, _ in links} | {orphan.folder for orphan in orphans}
    usual = {folder for folder, source in links if essence(source.parts) == essence(folder.parts)}
    claimed = set(second_keys.values())
    pairs = []
    for folder, keys in images.items():
        stray = folder not in used
        for key, names in keys.items():
            loose = not stray and (folder not in usual or key in claimed)
            for name, files in _shared_out(names, matched.get((folder, key), []), kind).items():
                pairs.append(Pair(folder, name, folder / name, next(iter(files), None), stray, loose, (*files[1:],)))
    return pairs + orphans


def _shared_out(names: list[str], files: list[Path], kind: Kind) -> dict[str, list[Path]]:
    """Images of one key, such as a.jpg and A.png. A label file is for those that it names best."""
    if len(names) == 1:
        return {names[0]: files}
    shares: dict[str, list[Path]] = {name: [] for name in names}
    for file in files:
        alike = [name for name in names if Path(name).stem == file.stem]
        alike = alike or [name for name in names if name == file.stem] or names
        for name in [name for name in alike if name in parts_of(kind.image_named(file))[-1:]] or alike:
            shares[name].append(file)
    return shares
