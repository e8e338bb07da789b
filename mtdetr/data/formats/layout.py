"""Sorts pairs of image and label file into splits, by list files or by folders."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mtdetr.data.formats.collector import Collector
from mtdetr.data.formats.lists import list_home, members, split_lists
from mtdetr.data.formats.naming import SPLITS, UNNAMED, split_of
from mtdetr.data.formats.pairs import Pair
from mtdetr.data.formats.tree import Tree
from mtdetr.data.images import Size
from mtdetr.data.labels import Fault, Note, Skipped


@dataclass
class Layout:
    splits: dict[str, list[Pair]]
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def labelled_images(self) -> int:
        return sum(1 for pairs in self.splits.values() for pair in pairs if pair.image and pair.label)


def _folder_splits(folders: Collection[Path], scope: Path) -> dict[Path, str]:
    """Of those that name one. Beside a train/, all of val/ is val: its test_tubes and obj_train_data too."""
    inner = {folder: folder.relative_to(scope) for folder in folders if folder.is_relative_to(scope)}
    plain = {folder: SPLITS[part] for folder in inner for part in map(str.lower, inner[folder].parts) if part in SPLITS}
    by_word = {folder: split for folder in inner if (split := split_of(inner[folder])) != UNNAMED}
    return by_word | plain if len(set(plain.values())) > 1 else by_word


def by_folder(pairs: list[Pair], scope: Path) -> dict[str, list[Pair]]:
    """The pairs that have their image or their label file within `scope`, by the split in their folders' names."""
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.folder, pair.label and pair.label.parent].append(pair)
    homes = {home for home, source in groups if home.is_relative_to(scope) or (source and source.is_relative_to(scope))}
    named = _folder_splits({folder for both in groups for folder in both if folder}, scope)
    # An image with no label file goes where its labelled neighbours go.
    of_home = {home: named.get(home) or named.get(source, UNNAMED) for home, source in groups if source}
    splits: dict[str, list[Pair]] = defaultdict(list)
    for (home, source), group in groups.items():
        if source and (home.is_relative_to(scope) or source.is_relative_to(scope)):
            splits[named.get(home) or named.get(source, UNNAMED)] += group
        elif not source and home in homes:
            splits[of_home.get(home) or named.get(home, UNNAMED)] += group
    return splits


def lay_out(listed: dict[str, list[Pair]], found: Mapping[str, list[Pair]], authority: str) -> Layout:
    """The splits that `authority` lists, and those `found` by folder that it doesn't mention."""
    layout = Layout(dict(listed))
    taken = {pair for pairs in listed.values() for pair in pairs}
    unused = []
    for split, pairs in found.items():
        is_new = split not in listed and (split != UNNAMED or "train" not in listed)
        for pair in (pair for pair in pairs if pair not in taken):
            if is_new and not pair.stray:
                layout.splits.setdefault(split, []).append(pair)
            elif pair.label:
                layout.skipped.append(Skipped(str(pair.label), f"it is in no split of {authority}", Fault.UNLISTED))
            elif pair.image:
                unused.append(pair.image)
    for split in sorted(layout.splits.keys() - listed.keys()) if listed else []:
        layout.notes.append(Note(f"The labels that {authority} leaves out are read as the split '{split}'"))
    if unused:
        layout.notes.append(Note("Images with no label file, outside the labelled splits, are not used", unused))
    return layout


def lay_out_folder(tree: Tree, pairs: list[Pair], scope: Path) -> Layout:
    """ImageSets decides if there is one, then the folders' names, then any train.txt and val.txt."""
    found = by_folder(pairs, scope)
    files = split_lists(tree, scope, {pair.label for pair in pairs if pair.image})
    if any(not pair.stray for split in found.keys() - {UNNAMED} for pair in found[split]):
        files = [file for file in files if list_home(file) != file.parent]
    contents = members(pairs, {str(file): [file] for file in files})
    stale = [file for file in files if contents[str(file)] and not any(pair.image for pair in contents[str(file)])]
    files = [file for file in files if contents[str(file)] and file not in stale]
    validation = {pair for file in files if split_of(file.name) == "val" for pair in contents[str(file)]}
    listed: dict[str, dict[Pair, None]] = defaultdict(dict)
    for file in files:
        shared = validation if file.name.lower().startswith("trainval") else set()
        listed[split_of(file.name)] |= dict.fromkeys(pair for pair in contents[str(file)] if pair not in shared)
    names = ", ".join(dict.fromkeys(file.name for file in files))
    layout = lay_out({split: list(held) for split, held in listed.items() if held}, found, names)
    layout.skipped += [Skipped(str(file), "none of the images in this list were found") for file in stale]
    if files:
        layout.notes.insert(0, Note("The splits follow the lists in", list(dict.fromkeys(f.parent for f in files))))
    return layout


def with_images(pairs: list[Pair], collector: Collector) -> Iterator[tuple[Pair, Path, Size]]:
    """The pairs whose image can be read, with its path and size. The others are reported to `collector`."""
    present, paths = [], []
    for pair in pairs:
        if pair.image is None:
            reason = "no image of this name was found" if pair.label else "it is listed, but the image was not found"
            collector.skip(pair.label or pair.name, reason, Fault.MISSING_IMAGE)
            continue
        for other in pair.others:
            collector.note(
                f"Images with a label file in {pair.label and pair.label.parent} have a second, unused one", other
            )
        present.append(pair)
        paths.append(collector.absolute(pair.image))
    for pair, path, size in zip(present, paths, collector.measure(paths), strict=True):
        if size:
            yield pair, path, size
