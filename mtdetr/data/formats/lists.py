"""Files that list a split's images: VOC's ImageSets, and the train.txt of Darknet and Ultralytics."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from mtdetr.data.formats.naming import SPLITS, UNNAMED, common_end, contradict, is_image, key_of, parts_of, split_of
from mtdetr.data.formats.pairs import Pair
from mtdetr.data.formats.tree import Tree, normal, read_lines

Sources = Mapping[str, Sequence[Path]]
"""For each split: folders, list files and single images."""

LIST_NAME = re.compile(rf"(autosplit_)?({'|'.join(SPLITS)})\d*([-_]?(list|images|files))?\.txt", re.IGNORECASE)
LIST_FOLDERS = ("imagesets", "splits", "lists")


def list_home(file: Path) -> Path:
    """The folder whose images a list speaks of."""
    return next((folder.parent for folder in file.parents[:2] if folder.name.lower() in LIST_FOLDERS), file.parent)


def _entries(file: Path) -> list[str]:
    """Without the column that VOC's lists for one class have."""
    lines = [line.strip('"') for line in read_lines(file) if not line.startswith("#")]
    flagged = [re.fullmatch(r"(\S+)\s+(-1|0|1)", line) for line in lines]
    return [match[1] for match in flagged if match] if all(flagged) else lines


def folders_listed(file: Path) -> set[Path]:
    """Those in which to look for a list's images: where its paths lead, and its home for those that lead nowhere."""
    written = {line.replace("\\", "/").rpartition("/")[0] for line in _entries(file)}
    # Unlike Path.is_dir, isdir doesn't raise for another user's folder.
    found = {folder for folder in written if folder and os.path.isdir(file.parent / folder)}  # noqa: PTH112
    return {normal(file.parent / folder) for folder in found} | ({list_home(file)} if found != written else set())


def _listed(file: Path, by_key: Mapping[str, list[Pair]], labelled: Collection[Path]) -> Iterator[Pair]:
    """A line may be a bare id, or a path from here or from another machine."""
    home, folder_names = list_home(file), {folder.name for folder in labelled}
    for line in _entries(file):
        *folders, name = parts_of(line) or [line]
        candidates = by_key.get(key_of(name), [])
        if home != file.parent and not folders:  # the years of a VOCdevkit may use the same ids
            candidates = [pair for pair in candidates if pair.folder.is_relative_to(home)]
        # Splits often number their images alike, so val/1.jpg must never find train/1.jpg.
        said = split_of("/".join(folders[-2:]))
        if said != UNNAMED:
            candidates = [pair for pair in candidates if not contradict(said, split_of(Path(*pair.folder.parts[-2:])))]
        if folders and (written := normal(file.parent / line.replace("\\", "/")).parent) in labelled:
            candidates = [pair for pair in candidates if pair.folder == written]
        elif folders and folders[-1] in folder_names:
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
    labelled = {folder for folder, held in by_folder.items() if not held[0].stray}

    def of(source: Path) -> list[Pair]:
        if source.is_dir():
            return [pair for folder, held in by_folder.items() if folder.is_relative_to(source) for pair in held]
        if is_image(source.name):
            return [pair for pair in by_key[key_of(source.name)] if pair.image == source]
        return list(_listed(source, by_key, labelled))

    return {
        split: list(dict.fromkeys(pair for source in named for pair in of(source))) for split, named in sources.items()
    }


def split_lists(tree: Tree, scope: Path, labels: Collection[Path | None]) -> list[Path]:
    """Those of VOC's detection task, or else those nearest to the top."""
    files = [file for file in tree.find(".txt", within=scope) if LIST_NAME.fullmatch(file.name) and file not in labels]
    for folder in ("main", *LIST_FOLDERS):
        if official := [
            file for file in files if list_home(file) != file.parent and file.parent.name.lower() == folder
        ]:
            return official
    loose = [file for file in files if list_home(file) == file.parent]
    return [file for file in loose if file.parent == min(loose, key=lambda file: len(file.parts)).parent]
