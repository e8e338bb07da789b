"""The FiftyOne dataset that belongs to a pool: its name, fields and first view."""

import re
from itertools import cycle
from pathlib import Path

import fiftyone as fo
from fiftyone.core.odm.dataset import ActiveFields

from mtdetr.errors import refuse_newer_format
from mtdetr.pool.store import Pool

FORMAT_VERSION = 1
INFO_KEY = "mtdetr"
FIRST_VIEW = "most-uncertain-first"
# The App's own choice is a hash of the name, which often gives two classes nearly the same colour.
CLASS_COLORS = ("#ff3b30", "#00c853", "#2979ff", "#ffab00", "#d500f9", "#00b8d4", "#ff80ab", "#8d6e63", "#aeea00")


def open_dataset(pool: Pool) -> fo.Dataset:
    ending = f"-{pool.manifest.id}"
    names = [name for name in fo.list_datasets() if name.endswith(ending)]
    if names:
        dataset = fo.load_dataset(names[0], reload=True)
    else:
        folder = pool.path.resolve() if isinstance(pool.path, Path) else pool.path
        title = re.sub(r"[^A-Za-z0-9]+", "-", folder.name).strip("-")[:60] or "pool"
        dataset = fo.Dataset(title + ending, persistent=True)
    if INFO_KEY not in dataset.info:
        _set_up(dataset, pool)
    refuse_newer_format(f"The dataset {dataset.name}", dataset.info[INFO_KEY]["format_version"], FORMAT_VERSION)
    if not dataset.has_saved_view(FIRST_VIEW):
        dataset.save_view(FIRST_VIEW, dataset.sort_by("uncertainty", reverse=True))
    return dataset


def _set_up(dataset: fo.Dataset, pool: Pool) -> None:
    """Every step can be repeated, and the last marks the dataset as ready, so a kill in between does no harm."""
    dataset.media_type = "image"
    dataset.add_sample_field("path", fo.StringField, description="The image, as the pool names it", read_only=True)
    dataset.add_sample_field("stamp", fo.StringField, description="The image's size and time", read_only=True)
    dataset.add_sample_field("uncertainty", fo.FloatField, description="From 0 to 1", read_only=True)
    dataset.add_sample_field("image_changed", fo.BooleanField, description="The boxes are for an earlier file")
    # Neither is read-only: the App's Annotate tab never loads if a field of boxes is.
    for name, description in (("predictions", "The model's boxes"), ("labels", "The boxes to correct")):
        dataset.add_sample_field(name, fo.EmbeddedDocumentField, fo.Detections, description=description)
    dataset.create_index("path")
    dataset.create_index("uncertainty")

    classes = list(dict.fromkeys(pool.manifest.classes))
    dataset.default_classes = classes
    schema = {"type": "detections", "component": "dropdown", "classes": classes, "attributes": []}
    dataset.update_label_schema("labels", schema)
    dataset.activate_label_schemas("labels")
    dataset.app_config.active_fields = ActiveFields(paths=["labels", "uncertainty"], exclude=False)
    colors = [{"value": name, "color": color} for name, color in zip(classes, cycle(CLASS_COLORS))]
    dataset.app_config.color_scheme = fo.ColorScheme(
        color_by="value", fields=[{"path": "labels", "colorByAttribute": "label", "valueColors": colors}]
    )
    described = pool.manifest.model_dump(mode="json", include={"classes", "category_ids", "fingerprint"})
    dataset.info[INFO_KEY] = {"format_version": FORMAT_VERSION, "pool_id": pool.manifest.id, **described}
    dataset.save()
