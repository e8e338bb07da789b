"""A folder of labels and their images that `mtdetr labels` writes, and may write again while nobody has changed it."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from mtdetr.console import progress, say
from mtdetr.data.formats.naming import is_image
from mtdetr.data.identity import file_digest, has_digest, quick_digest
from mtdetr.data.prefetch import MAX_THREADS, prefetch
from mtdetr.data.receipt import Receipt
from mtdetr.data.writers import FORMATS, FileNames, Splits, renamed
from mtdetr.errors import UserError
from mtdetr.files import sole_writer
from mtdetr.locations import Location
from mtdetr.text import counted

STAGING_NAME = ".labels.partial"


def _entries(folder: Path) -> Iterator[Path]:
    """At any depth, each folder before what it holds. Ultralytics leaves a cache, which is nobody's work."""
    for home, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        names = [name for name in sorted(files) if name[0] != "." and not name.endswith(".cache")]
        yield from (Path(home, name).relative_to(folder) for name in [*folders, *names])


def _digest(folder: Path, receipt: Receipt) -> str:
    """Of every name, and of the content of all but links."""
    digest, of_image = hashlib.sha256(), quick_digest if receipt.format_version == 1 else file_digest
    for entry in _entries(folder):
        digest.update(os.fsencode(entry.as_posix()))
        if not (path := folder / entry).is_symlink() and path.is_file():
            digest.update(of_image(path).encode() if is_image(path.name) else path.read_bytes())
    return digest.hexdigest()


def _leaving(old: Receipt, new: Receipt) -> dict[str, str]:
    """As `Receipt.originals`, the reviewed images that the folder would no longer hold."""
    staying = {*new.originals}
    if old.format_version == 1:
        staying = {quick_digest(Path(path)) for path in new.originals.values()}
    return {digest: path for digest, path in old.originals.items() if digest not in staying}


def _refuse_to_lose(folder: Path, old: Receipt | None, new: Receipt, images: list[Path]) -> None:
    home = folder.resolve()
    if old is None:
        problem = "is not empty"
    elif old.dataset and (old.dataset, old.dataset_id) != (new.dataset, new.dataset_id):
        problem = f"holds the reviewed labels of another dataset, {old.dataset}"
    elif any(parent.resolve().is_relative_to(home) for parent in {image.parent for image in images}):
        problem = "holds some of the images that are to be written"
    elif last := [path for digest, path in _leaving(old, new).items() if not has_digest(Path(path), digest)]:
        problem = f"holds {counted(len(last), 'reviewed image')} whose original is gone or changed, such as {last[0]}"
    elif old.digest not in (None, _digest(folder, old)):
        problem = "has been changed since it was written"
    else:
        return
    raise UserError(f"{folder} {problem}, and is left as it is. Choose a new folder for --out.")


def _place(image: Location, target: Path, link: bool) -> None:
    if link and isinstance(image, Path):
        with suppress(OSError):  # Windows and some disks have no links.
            return target.symlink_to(image)
    target.write_bytes(image.read_bytes())


def _move_in(staging: Path, folder: Path) -> None:
    """File by file, so that a training run never misses an image that stays."""
    staged = dict.fromkeys(_entries(staging))
    stale = [folder / entry for entry in _entries(folder) if entry not in staged]
    for path in [*folder.glob("labels/*.cache"), *reversed(stale)]:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    for entry in staged:
        if (staging / entry).is_dir():
            (folder / entry).mkdir(exist_ok=True)
        else:
            (staging / entry).replace(folder / entry)


def write_label_folder(
    splits: Splits, folder: Path, format: str, receipt: Receipt, remote: Mapping[Path, Location] | None = None
) -> None:
    """Reviewed images are copied, so that the folder is whole by itself. The others can be millions, and are linked.

    `remote` says where to fetch the examples that are not on this machine.
    """
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a new folder for --out.")
    paths = [example.path for labels in splits.values() for example in labels.examples]
    digests = dict(zip(paths, prefetch(file_digest, paths, MAX_THREADS), strict=True)) if receipt.dataset else {}
    receipt = receipt.model_copy(update={"originals": {digest: str(path) for path, digest in digests.items()}})
    with sole_writer(folder):
        old = None
        if any(folder.glob("[!.]*")):
            _refuse_to_lose(folder, old := Receipt.read(folder), receipt, paths)
        if old and (leaving := [*_leaving(old, receipt).values()]):
            images = counted(len(leaving), "image")
            say(f"Taking {images} out of {folder}, no longer marked reviewed for these classes, such as {leaving[0]}.")
        names = FileNames(old.names if old else {})
        staging, named = folder / STAGING_NAME, renamed(splits, names, digests)
        receipt.names = names.given
        shutil.rmtree(staging, ignore_errors=True)
        try:
            moves: list[tuple[Location, Path]] = []
            for split, labels in splits.items():
                (home := staging / FORMATS[format].images.format(split=split)).mkdir(parents=True, exist_ok=True)
                sources = [(remote or {}).get(example.path, example.path) for example in labels.examples]
                moves += zip(sources, (home / example.path for example in named[split].examples), strict=True)
            FORMATS[format].write(named, staging)
            with progress("Writing", len(moves), "images") as bar:
                for _ in prefetch(lambda move: _place(*move, not receipt.dataset), moves, MAX_THREADS):
                    bar.advance()
            digest = _digest(staging, receipt)
            # With no digest, the receipt keeps readers out, and lets the same command go on after a kill.
            receipt.write(folder)
            _move_in(staging, folder)
            receipt.model_copy(update={"digest": digest}).write(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
