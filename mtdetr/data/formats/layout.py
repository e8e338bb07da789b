"""Sorts pairs of image and label file into splits, by list files or by folders."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mtdetr.data.formats.collector import Collector, Size
from mtdetr.data.formats.naming import SPLITS, UNNAMED, common_end, contradict, is_image, key_of, parts_of, split_of
from mtdetr.data.formats.pairs import Pair
from mtdetr.data.formats.tree import Tree, normal, read_lines
from mtdetr.data.labels import Fault, Note, Skipped

Sources = Mapping[str, Sequence[Path]]
"""For each split: folders, list files and single images."""

LIST_NAME = re.compile(rf"({'|'.join(SPLITS)})\d*([-_]?(list|images|files))?\.txt", re.IGNORECASE)


@dataclass
class Layout:
    splits: dict[str, list[Pair]]
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


def list_home(file: Path) -> Path:
    """The folder whose images a list speaks of."""
    return next((folder.parent for folder in file.parents[:2] if folder.name.lower() == "imagesets"), file.parent)


def _entries(file: Path) -> list[str]:
    """Without the column that VOC's lists for one class have."""
    lines = [line.strip('"') for line in read_lines(file) if not line.startswith("#")]
    flagged = [re.fullmatch(r"(\S+)\s+(-1|0|1)", line) for line in lines]
    return [match[1] for match in flagged if match] if all(flagged) else lines


def folders_listed(file: Path) -> set[Path]:
    """Those that a list's paths lead to as they are written."""
    written = {line.replace("\\", "/").rpartition("/")[0] for line in _entries(file)} - {""}
    return {normal(file.parent / folder) for folder in written if (file.parent / folder).is_dir()}


def _listed(file: Path, by_key: Mapping[str, list[Pair]], folder_names: Collection[str]) -> Iterator[Pair]:
    """A line may be a bare id, or a path from here or from another machine."""
    home = list_home(file)
    for line in _entries(file):
        *folders, name = parts_of(line) or [line]
        candidates = by_key.get(key_of(name), [])
        if home != file.parent:  # the years of a VOCdevkit may use the same ids
            candidates = [pair for pair in candidates if pair.folder.is_relative_to(home)]
        # Splits often number their images alike, so val/1.jpg must never find train/1.jpg.
        said = split_of("/".join(folders[-2:]))
        if said != UNNAMED:
            candidates = [pair for pair in candidates if not contradict(said, split_of(Path(*pair.folder.parts[-2:])))]
        if folders and folders[-1] in folder_names:
            candidates = [pair for pair in candidates if pair.folder.name == folders[-1]]
        if len(candidates) > 1:
            ranks = [
                (
                    common_end(folders, pair.folder.parts),
                    pair.label is not None,
                    pair.name == name,
                    split_of(pair.folder.name) == split_of(file.name),
                    pair.folder.is_relative_to(home),
                )
                for pair in candidates
            ]
            candidates = [candidates[ranks.index(max(ranks))]]
        yield candidates[0] if candidates else Pair(home, line, None, None)


def members(pairs: list[Pair], sources: Sources) -> dict[str, list[Pair]]:
    by_key, by_folder = defaultdict(list), defaultdict(list)
    for pair in pairs:
        by_key[key_of(pair.name)].append(pair)
        by_folder[pair.folder].append(pair)
    folder_names = {folder.name for folder, held in by_folder.items() if not held[0].stray}

    def of(source: Path) -> list[Pair]:
        if source.is_dir():
            return [pair for folder, held in by_folder.items() if folder.is_relative_to(source) for pair in held]
        if is_image(source.name):
            return [pair for pair in by_key[key_of(source.name)] if pair.image == source]
        return list(_listed(source, by_key, folder_names))

    return {
        split: list(dict.fromkeys(pair for source in named for pair in of(source))) for split, named in sources.items()
    }


def _split_by_folder(pair: Pair, scope: Path) -> str:
    folders = [pair.folder, *([pair.label.parent] if pair.label else [])]
    splits = [split_of(folder.relative_to(scope)) for folder in folders if folder.is_relative_to(scope)]
    return next((split for split in splits if split != UNNAMED), UNNAMED)


def by_folder(pairs: list[Pair], scope: Path) -> dict[str, list[Pair]]:
    """The pairs that have their image or their label file within `scope`, by the split in their folders' names."""
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.folder, pair.label and pair.label.parent].append(pair)
    homes = {home for home, source in groups if home.is_relative_to(scope) or (source and source.is_relative_to(scope))}
    # An image with no label file goes where its labelled neighbours go.
    of_home = {home: _split_by_folder(group[0], scope) for (home, source), group in groups.items() if source}
    splits = defaultdict(list)
    for (home, source), group in groups.items():
        if source and (home.is_relative_to(scope) or source.is_relative_to(scope)):
            splits[_split_by_folder(group[0], scope)] += group
        elif not source and home in homes:
            splits[of_home.get(home) or _split_by_folder(group[0], scope)] += group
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


def _split_lists(tree: Tree, scope: Path, labels: Collection[Path | None]) -> list[Path]:
    """Those of VOC's detection task, or else those nearest to the top."""
    files = [file for file in tree.find(".txt", within=scope) if LIST_NAME.fullmatch(file.name) and file not in labels]
    for folder in ("main", "imagesets"):
        if official := [
            file for file in files if list_home(file) != file.parent and file.parent.name.lower() == folder
        ]:
            return official
    loose = [file for file in files if list_home(file) == file.parent]
    return [file for file in loose if file.parent == min(loose, key=lambda file: len(file.parts)).parent]


def lay_out_folder(tree: Tree, pairs: list[Pair], scope: Path) -> Layout:
    """ImageSets decides if there is one, then the folders' names, then any train.txt and val.txt."""
    found = by_folder(pairs, scope)
    files = _split_lists(tree, scope, {pair.label for pair in pairs if pair.image})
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
