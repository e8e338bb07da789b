"""Writes tiny data sets, file by file."""

import io
from functools import cache

from PIL import Image

from mtdetr.data.dataset import read_dataset

IMAGE = object()
ROW = "0 0.2 0.2 0.2 0.2"
BOX = [10, 5, 30, 15]
"""What `ROW` and `xml()` mean on an `IMAGE`, which is 100x50."""


@cache
def picture(size=(100, 50)):
    stream = io.BytesIO()
    Image.new("RGB", size).save(stream, "JPEG")
    return stream.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = picture() if content is IMAGE else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def thing(name="cat", box=BOX, more=""):
    corners = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object>{more}<name>{name}</name><bndbox>{corners}</bndbox></object>"


def xml(*things, size=(100, 50), filename="other.jpg"):
    head = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{head}{''.join(things or [thing()])}</annotation>"


def contents(source):
    """For each split, each image's name with the classes of its boxes."""
    dataset = read_dataset(source)
    return {
        split: {example.path.name: [dataset.classes[label] for label in example.labels] for example in labels.examples}
        for split, labels in dataset.splits.items()
    }


def noted(dataset, words):
    """The names of the files that the one note with these words concerns."""
    [note] = [note for note in dataset.notes if words in note.text]
    return [path.name for path in note.paths]
