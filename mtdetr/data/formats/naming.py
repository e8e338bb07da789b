"""What the names of files and folders say: their split, their role, and which other name they stand for."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import PurePath
from urllib.parse import unquote

from mtdetr.data.listing import IMAGE_SUFFIXES

SPLITS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
UNNAMED = "all"
SPLIT_ORDER = ("train", UNNAMED, "val", "test")
IMAGE_FOLDER = re.compile(r"(jpeg|png)?images?|imgs?|photos|pictures")
ROLE = re.compile(rf"{IMAGE_FOLDER.pattern}|data|labels?|labeltxt|ann(o|ot|otation)?s?|xmls?|txts?")
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?:set|dataset|{ROLE.pattern})?(?![a-z])")


def folded(name: str) -> str:
    """Windows and macOS ignore letter case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


def split_of(path: PurePath | str) -> str:
    """By the last word that names one, be it val2017, valset or ValImages."""
    found = SPLIT_WORD.findall(str(path).lower())
    return SPLITS[found[-1][0]] if found else UNNAMED


def contradict(first: str, second: str) -> bool:
    """Of two splits."""
    return first != second and UNNAMED not in (first, second)


@lru_cache(4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", folded(name)))


def has_role(name: str) -> bool:
    """Whether a folder is named for holding images or labels."""
    return any(ROLE.fullmatch(word) for word in _words(name))


def essence(parts: Iterable[str]) -> tuple[str, ...]:
    """A path's words without those for images and labels: the same for labels/valid and for val_images."""
    return tuple(SPLITS.get(word, word) for part in parts for word in _words(part) if not ROLE.fullmatch(word))


def is_generic(name: str) -> bool:
    """Whether a folder's name says only what any data set's might: val_images, but not fish_images."""
    return set(essence([name])) <= SPLITS.keys()


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return dot + suffix.lower() if dot else ""


def is_image(name: str) -> bool:
    return suffix_of(name) in IMAGE_SUFFIXES


def key_of(name: str) -> str:
    """What an image and its label file share: the same for a.JPG, a.txt and a.jpg.xml."""
    name = folded(name)
    if suffix_of(name) in (".txt", ".xml"):
        name = name.rpartition(".")[0]
    while is_image(name):  # converters write a.png.jpg
        name = name.rpartition(".")[0]
    return name


def before_upload(name: str) -> str:
    """Label Studio puts a code before each file's name, and people then add the images under their own."""
    return unquote(re.sub(r"^[0-9a-f]{8}(-|__)", "", name)).rpartition("/")[2]


def parts_of(written: str) -> list[str]:
    """Of a path that any system wrote, without its drive."""
    return [part for part in re.split(r"[/\\]", re.sub(r"^[A-Za-z]:", "", written)) if part not in ("", ".", "..")]


def common_end(first: Sequence[str], second: Sequence[str]) -> int:
    """How many of their last parts two paths share."""
    differences = [folded(one) != folded(other) for one, other in zip(first[::-1], second[::-1], strict=False)]
    return [*differences, True].index(True)
