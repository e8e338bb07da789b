"""From what the user named to the splits of a VOC or a YOLO data set."""

from dataclasses import replace
from pathlib import Path

from mtdetr.data.formats import voc, yolo
from mtdetr.data.formats.layout import Layout, by_folder, lay_out, lay_out_folder
from mtdetr.data.formats.lists import folders_listed, list_home, members
from mtdetr.data.formats.naming import SPLIT_ORDER, UNNAMED, is_generic, split_of
from mtdetr.data.formats.pairs import pair_up
from mtdetr.data.formats.tree import Tree, listing, surroundings
from mtdetr.data.formats.yolo_description import DESCRIPTION_SUFFIXES, Description, likeliest_descriptions
from mtdetr.data.formats.yolo_names import NAMES_FILE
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


def _description_above(folder: Path) -> Description | None:
    """For its class names, when only a part of the data set was named."""
    for above in surroundings(folder):
        names = listing(above)[0]
        if found := likeliest_descriptions([above / name for name in names]):
            if any(other.names != found[0].names for other in found):
                raise UserError(f"The YOLO descriptions in {above} give different classes. Name one.")
            return found[0]
        if not is_generic(above.name) and any(map(NAMES_FILE.fullmatch, names)):
            break  # It is a data set of its own, and what lies above describes another.
    return None


def _fullest(layouts: dict[str, Layout]) -> tuple[str, Layout]:
    """The format that labels the most images. VOC wins a tie, since YOLO files beside it are converted from it."""
    return max(layouts.items(), key=lambda item: item[1].labelled_images())


def _read(name: str, layout: Layout, source: Path, tree: Tree, description: Description | None = None) -> Found:
    if description:
        layout.skipped[:0], layout.notes[:0] = description.skipped, description.notes
    layout.splits = {split: layout.splits[split] for split in SPLIT_ORDER if layout.splits.get(split)}
    if not layout.splits:
        cause = f" {layout.skipped[0].path}: {layout.skipped[0].reason}." if layout.skipped else ""
        raise UserError(f"{source} leads to no labelled images.{cause} Name the folder with the images and labels.")
    if name == "voc":
        splits = voc.read_voc(layout, source)
    else:
        if description is None:
            description = _description_above(source if source.is_dir() else list_home(source))
            if description and description.names:
                layout.notes.append(Note("The class names are those of", [description.file]))
        splits = yolo.read_yolo(layout, source, tree, description)
    first, labels = next(iter(splits.items()))
    splits[first] = replace(labels, skipped=layout.skipped + labels.skipped, notes=layout.notes + labels.notes)
    return name, splits


def read_folder(folder: Path, tree: Tree, description: Description | None = None, wanted: str = "") -> Found | None:
    """With the splits that its own lists and folders give. The format is the `wanted` one, if it is there."""
    tree.add_with_companions(folder)
    formats = _formats_around(tree, folder)
    if not formats:
        return None
    tree.add_images_near(folder)
    formats = [wanted] if wanted in formats else formats
    layouts = {name: lay_out_folder(tree, pair_up(tree, KINDS[name], named=folder), folder) for name in formats}
    name, layout = _fullest(layouts)
    if not any(pair.label for pairs in layout.splits.values() for pair in pairs):
        return None
    return _read(name, layout, folder, tree, description)


def read_described(description: Description, tree: Tree, scope: Path | None = None) -> Found:
    """`scope` is the folder that the user named, if it wasn't the description itself."""
    home, named = description.file.parent, [source for each in description.sources.values() for source in each]
    if not named and (found := read_folder(scope or home, tree, description, "yolo")):
        return found
    lists = [source for source in named if source.suffix.lower() == ".txt"]
    folders = {source if source.is_dir() else source.parent for source in named if source not in lists}
    folders |= {folder for file in lists for folder in folders_listed(file)}
    # Splits that the description forgot lie beside those that it names. Its own folder may hold other data sets, too.
    tops = [above for folder in sorted(folders) for above in surroundings(folder) if above.is_relative_to(home)]
    top = min(tops, key=lambda folder: len(folder.parts), default=None)
    for folder in sorted(folders | ({top} if top else set())):
        tree.add_with_companions(folder)
    preferred = {folder for folder in tree.files if folders.intersection((folder, *folder.parents))}
    # People write the description first, and convert their XML files later.
    name = "voc" if top and formats_in(tree, top) == ["voc"] else "yolo"
    pairs = pair_up(tree, KINDS[name], preferred)
    listed = {split: held for split, held in members(pairs, description.sources).items() if held}
    layout = lay_out(listed, by_folder(pairs, top) if top else {}, description.file.name)
    if away := [source for source in named if not source.is_relative_to(scope or home)]:
        layout.notes.append(Note(f"{description.file.name} leads out of its folder, to", away))
    return _read(name, layout, description.file, tree, description)


def read_descriptions_in(folder: Path, tree: Tree) -> Found | None:
    """One for the whole data set, or one in the folder of each split where those were exported one by one."""
    files = tree.find(*DESCRIPTION_SUFFIXES, within=folder)
    found = likeliest_descriptions([file for file in files if len(file.relative_to(folder).parts) <= DESCRIPTION_DEPTH])
    if len(found) < 2:
        return read_described(found[0], tree, folder) if found else None
    of_split = {split_of(description.file.parent.relative_to(folder)): description for description in found}
    if len(of_split) == len(found) and UNNAMED not in of_split:
        parts = {split: read_described(description, Tree()) for split, description in of_split.items()}
        if all(name == "yolo" and len(splits) == 1 for name, splits in parts.values()):
            return "yolo", {split: labels for split, (_, splits) in parts.items() for labels in splits.values()}
    raise UserError(f"Both {found[0].file} and {found[1].file} describe a YOLO data set. Name the one to use.")


def read_list(file: Path) -> Found:
    """A list of images, such as ImageSets/Main/trainval.txt or Darknet's train.txt."""
    tree, home = Tree(), list_home(file)
    for folder in sorted(folders_listed(file)):
        tree.add_with_companions(folder)
    sources = {split_of(file.name): [file]}
    layouts = {name: Layout(members(pair_up(tree, KINDS[name]), sources)) for name in _formats_around(tree, home)}
    if not any(layout.labelled_images() for layout in layouts.values()):
        raise UserError(
            f"{file} lists no image that was found with a VOC or YOLO label file. Name the data set's folder."
        )
    return _read(*_fullest(layouts), file, tree)


def read_label(file: Path, name: str) -> Found:
    """The label file of one image."""
    tree = Tree()
    tree.add_with_companions(file.parent)
    tree.add_images_near(file.parent)
    pairs = [pair for pair in pair_up(tree, KINDS[name], named=file.parent) if file in (pair.label, *pair.others)]
    return _read(name, Layout({UNNAMED: [replace(pair, label=file, others=()) for pair in pairs]}), file, tree)
