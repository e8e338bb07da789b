"""From what the user named to the splits of a VOC or a YOLO data set."""

from dataclasses import replace
from pathlib import Path

from mtdetr.data.formats import voc, yolo
from mtdetr.data.formats.layout import Layout, by_folder, folders_listed, lay_out, lay_out_folder, list_home, members
from mtdetr.data.formats.naming import SPLIT_ORDER, UNNAMED, split_of
from mtdetr.data.formats.pairs import pair_up
from mtdetr.data.formats.tree import Tree, listing, surroundings
from mtdetr.data.formats.yolo_description import DESCRIPTION_SUFFIXES, Description, choose_description
from mtdetr.data.labels import LabelSet, Note
from mtdetr.errors import UserError

Found = tuple[str, dict[str, LabelSet]]
"""The format, and the splits."""

KINDS = {"voc": voc.KIND, "yolo": yolo.KIND}
DESCRIPTION_DEPTH = 3


def formats_in(tree: Tree, folder: Path) -> list[str]:
    tests = {"voc": voc.is_voc, "yolo": yolo.has_rows}
    return [name for name, test in tests.items() if any(map(test, tree.find(KINDS[name].suffix, within=folder)))]


def _formats_around(tree: Tree, folder: Path) -> list[str]:
    """Those in `folder`, or else in its companions."""
    return formats_in(tree, folder) or formats_in(tree, Path(folder.anchor))


def description_in(tree: Tree, folder: Path) -> Description | None:
    files = tree.find(*DESCRIPTION_SUFFIXES, within=folder)
    return choose_description([file for file in files if len(file.relative_to(folder).parts) <= DESCRIPTION_DEPTH])


def _description_above(folder: Path) -> Description | None:
    """For its class names, when only a part of the data set was named."""
    found = (choose_description([above / name for name in listing(above)[0]]) for above in surroundings(folder))
    return next(filter(None, found), None)


def _read(name: str, layout: Layout, source: Path, tree: Tree, description: Description | None = None) -> Found:
    layout.splits = {split: layout.splits[split] for split in SPLIT_ORDER if layout.splits.get(split)}
    if not layout.splits:
        cause = f" {layout.skipped[0].path}: {layout.skipped[0].reason}." if layout.skipped else ""
        raise UserError(f"{source} leads to no labelled images.{cause} Name the folder with the images and labels.")
    if name == "voc":
        splits = voc.read_voc(layout, source)
    else:
        description = description or _description_above(source if source.is_dir() else list_home(source))
        splits = yolo.read_yolo(layout, source, tree, description)
    first, labels = next(iter(splits.items()))
    splits[first] = replace(labels, skipped=layout.skipped + labels.skipped, notes=layout.notes + labels.notes)
    return name, splits


def read_folder(folder: Path, tree: Tree, first: str = "voc") -> Found | None:
    """One with no description in it. If it has both formats, the YOLO files are as a rule converted from VOC."""
    tree.add_with_companions(folder)
    for name in sorted(_formats_around(tree, folder), key=first.__ne__):
        tree.add_images_near(folder)
        layout = lay_out_folder(tree, pair_up(tree, KINDS[name], named=folder), folder)
        if any(pair.label for pairs in layout.splits.values() for pair in pairs):
            return _read(name, layout, folder, tree)
    return None


def read_described(description: Description, tree: Tree, scope: Path | None = None) -> Found:
    """`scope` is the folder that the user named, if it wasn't the description itself."""
    home, named = description.file.parent, [source for each in description.sources.values() for source in each]
    lists = [source for source in named if source.suffix.lower() == ".txt"]
    folders = {source if source.is_dir() else list_home(source) for source in named}
    folders |= {folder for file in lists for folder in folders_listed(file)}
    # Splits that the description forgot lie beside those that it names. Its own folder may hold other data sets, too.
    tops = [above for folder in folders for above in surroundings(folder) if above.is_relative_to(home)]
    top = min(tops, key=lambda folder: len(folder.parts), default=None if named else scope or home)
    for folder in sorted(folders | ({top} if top else set())):
        tree.add_with_companions(folder)
    preferred = {folder for folder in tree.files if folders.intersection((folder, *folder.parents))}
    # Ultralytics' own VOC.yaml describes a folder that holds the XML files until they are converted.
    name = "voc" if top and formats_in(tree, top) == ["voc"] else "yolo"
    pairs = pair_up(tree, KINDS[name], preferred)
    listed = {split: held for split, held in members(pairs, description.sources).items() if held}
    layout = lay_out(listed, by_folder(pairs, top) if top else {}, description.file.name)
    layout.skipped[:0] = description.skipped
    if away := [source for source in named if not source.is_relative_to(scope or home)]:
        layout.notes.append(Note(f"{description.file.name} leads out of its folder, to", away))
    return _read(name, layout, description.file, tree, description)


def read_list(file: Path) -> Found:
    """A list of images, such as ImageSets/Main/trainval.txt or Darknet's train.txt."""
    tree, home = Tree(), list_home(file)
    for folder in (home, *sorted(folders_listed(file))):
        tree.add_with_companions(folder)
    formats = _formats_around(tree, home)
    if not formats:
        raise UserError(f"There are no VOC or YOLO label files for the images in {file}. Name the data set's folder.")
    # Label files in a list's own format outnumber any others.
    listed = {name: members(pair_up(tree, KINDS[name]), {split_of(file.name): [file]}) for name in formats}
    name = max(formats, key=lambda name: sum(bool(pair.label) for pairs in listed[name].values() for pair in pairs))
    return _read(name, Layout(listed[name]), file, tree)


def read_label(file: Path, name: str) -> Found:
    """The label file of one image."""
    tree = Tree()
    tree.add_with_companions(file.parent)
    tree.add_images_near(file.parent)
    pairs = [pair for pair in pair_up(tree, KINDS[name], named=file.parent) if file in (pair.label, *pair.others)]
    return _read(name, Layout({UNNAMED: [replace(pair, label=file, others=()) for pair in pairs]}), file, tree)
