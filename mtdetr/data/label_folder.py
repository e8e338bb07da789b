"""A folder of labels and their images that `mtdetr labels` writes, and may write again while nobody has changed it."""

import hashlib
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mtdetr.console import progress
from mtdetr.data.formats.naming import is_image
from mtdetr.data.prefetch import MAX_THREADS, prefetch
from mtdetr.data.receipt import Receipt
from mtdetr.data.writers import FORMATS, Splits, renamed
from mtdetr.errors import UserError
from mtdetr.files import sole_writer
from mtdetr.locations import Location

STAGING_NAME = ".labels.partial"


def _visible(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*"))


def _digest(folder: Path) -> str:
    """Of every file's name, and of the label files' content. Ultralytics leaves a cache, which is nobody's work."""
    digest = hashlib.sha256()
    for home, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(home, name) for name in sorted(files) if name[0] != "." and not name.endswith(".cache")):
            digest.update(os.fsencode(path.relative_to(folder).as_posix()))
            digest.update(b"" if is_image(path.name) else hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _refuse_to_lose(folder: Path, dataset: str | None) -> None:
    if not _visible(folder):
        return
    old = Receipt.read(folder)
    if old is None:
        problem = "is not empty"
    elif old.dataset not in (None, dataset):
        problem = f"holds the reviewed labels of {old.dataset}"
    elif old.digest not in (None, _digest(folder)):
        problem = "has been changed since it was written"
    else:
        return
    raise UserError(f"{folder} {problem}, and is left as it is. Choose a new folder for --out.")


def _place(image: Location, target: Path, link: bool) -> None:
    if link and isinstance(image, Path):
        with suppress(OSError):  # Windows and some disks have no links.
            return target.symlink_to(image)
    target.write_bytes(image.read_bytes())


def write_label_folder(
    splits: Splits, folder: Path, format: str, receipt: Receipt, remote: Mapping[Path, Location] | None = None
) -> None:
    """Reviewed images are copied, so that the folder is whole by itself. The others can be millions, and are linked.

    `remote` says where to fetch the examples that are not on this machine.
    """
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a new folder for --out.")
    with sole_writer(folder):
        _refuse_to_lose(folder, receipt.dataset)
        staging, named = folder / STAGING_NAME, renamed(splits)
        shutil.rmtree(staging, ignore_errors=True)
        try:
            moves: list[tuple[Location, Path]] = []
            for split, labels in splits.items():
                (images := staging / FORMATS[format].images.format(split=split)).mkdir(parents=True, exist_ok=True)
                sources = [(remote or {}).get(example.path, example.path) for example in labels.examples]
                moves += zip(sources, (images / example.path for example in named[split].examples), strict=True)
            FORMATS[format].write(named, staging)
            with progress("Writing", len(moves), "images") as bar:
                for _ in prefetch(lambda move: _place(*move, not receipt.dataset), moves, MAX_THREADS):
                    bar.advance()
            digest = _digest(staging)
            # With no digest, the receipt keeps readers out, and lets the same command go on after a kill.
            receipt.write(folder)
            for entry in _visible(folder):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            for entry in _visible(staging):
                entry.rename(folder / entry.name)
            receipt.model_copy(update={"digest": digest}).write(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
