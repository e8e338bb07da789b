"""What makes a dataset ready to work in: its saved views, the plan and the near-duplicates in them, and the layout."""

from itertools import cycle
from urllib.parse import quote

import fiftyone as fo
from fiftyone import ViewField
from fiftyone.core.odm.dataset import ActiveFields, SidebarGroupDocument
from fiftyone.core.utils import to_slug
from pymongo import UpdateMany, UpdateOne

from mtdetr.data.formats.fiftyone_schema import LABELS, REVIEWED
from mtdetr.database import samples_of
from mtdetr.pool.duplicates import duplicate_groups
from mtdetr.pool.plans import latest_plan
from mtdetr.pool.store import Pool

TO_ANNOTATE, UNCERTAIN = "to annotate", "uncertain"
WORKSPACE = "map"
# The App's own choice is a hash of the name, which often gives two classes nearly the same colour.
CLASS_COLORS = ("#ff3b30", "#00c853", "#2979ff", "#ffab00", "#d500f9", "#00b8d4", "#ff80ab", "#8d6e63", "#aeea00")
SIDEBAR = {
    "tags": ["tags", "_label_tags"],
    "boxes": [LABELS, "predictions", "proposed"],
    "review": ["plan_rank", "plan_reason", "uncertainty", "confused", "duplicate_group", "image_changed", "path"],
}


def _views(dataset: fo.Dataset) -> dict[str, tuple[fo.DatasetView, str]]:
    """They choose whole images. In a view that filters boxes, saving an image would delete the hidden ones."""
    waiting = dataset.match({"$or": [{"tags": {"$ne": REVIEWED}}, {"image_changed": True}]})
    uncertain = waiting.match(ViewField("uncertainty") >= 0).sort_by("uncertainty", reverse=True)
    return {
        TO_ANNOTATE: (
            waiting.match({"plan_rank": {"$gt": 0}}).sort_by("plan_rank"),
            "The latest plan, less what is reviewed",
        ),
        UNCERTAIN: (uncertain, "Not reviewed, most uncertain first"),
        "confused class pairs": (
            uncertain.match({"confused.0": {"$exists": True}}),
            "A box is torn between two classes. The field `confused` counts and filters the pairs",
        ),
        "nothing found": (
            uncertain.match({"predictions.detections.0": {"$exists": False}}),
            "No box passed its threshold",
        ),
        "near-duplicates": (
            dataset.match({"duplicate_group": {"$gt": 0}}).sort_by("duplicate_group"),
            "Side by side, largest group first",
        ),
        REVIEWED: (dataset.match_tags(REVIEWED), "These count as truth"),
    }


def save_views(dataset: fo.Dataset) -> None:
    """Those that are missing, so that people's changes to them stay."""
    slugs = set(map(to_slug, dataset.list_saved_views()))
    for name, (view, description) in _views(dataset).items():
        if to_slug(name) not in slugs:
            dataset.save_view(name, view, description=description)
    if not dataset.has_workspace(WORKSPACE):
        panels = fo.Panel(type="Samples", pinned=True), fo.Panel(type="Embeddings")
        # A space is blank unless it names its active panel.
        spaces = [fo.Space(children=[panel], active_child=panel.component_id) for panel in panels]
        layout = fo.Space(children=spaces, orientation="horizontal", sizes=[0.62, 0.38])
        dataset.save_workspace(WORKSPACE, layout, description="The images beside their embeddings")


def arrange(dataset: fo.Dataset) -> None:
    """The App's sidebar and colours, as far as people have not chosen their own."""
    config = dataset.app_config
    config.active_fields = config.active_fields or ActiveFields(paths=[LABELS, "tags"], exclude=False)
    if not config.sidebar_groups:
        shown = {path for paths in SIDEBAR.values() for path in paths}
        rest = [path for group in config.default_sidebar_groups(dataset) for path in group.paths if path not in shown]
        metadata = [path for path in rest if path.startswith("metadata.")]
        folded = {"metadata": metadata, "more": [path for path in rest if path not in metadata]}
        config.sidebar_groups = [
            SidebarGroupDocument(name=name, paths=paths, expanded=name in SIDEBAR)
            for name, paths in (SIDEBAR | folded).items()
        ]
    ours = {"path": LABELS, "colorByAttribute": "label", "valueColors": []}
    config.color_scheme = config.color_scheme or fo.ColorScheme(color_by="value", fields=[ours])
    for field in (field for field in config.color_scheme.fields or [] if field["path"] == LABELS):
        colors = field.get("valueColors") or []
        taken = {entry["value"] for entry in colors}
        pairs = zip(dataset.default_classes, cycle(CLASS_COLORS))
        field["valueColors"] = [*colors, *({"value": n, "color": color} for n, color in pairs if n not in taken)]
    dataset.save()


def address_of(dataset: fo.Dataset) -> str:
    """What follows the host, to open it on the plan if any of that is left."""
    planned = dataset.has_saved_view(TO_ANNOTATE) and len(dataset.load_saved_view(TO_ANNOTATE).limit(1))
    return (
        f"/datasets/{quote(dataset.name)}?view={to_slug(TO_ANNOTATE if planned else UNCERTAIN)}&workspace={WORKSPACE}"
    )


def show_plan(pool: Pool, dataset: fo.Dataset) -> None:
    clearing = UpdateMany({"plan_rank": {"$gt": 0}}, {"$unset": {"plan_rank": "", "plan_reason": ""}})
    ranking = [
        UpdateOne({"path": pick.path}, {"$set": {"plan_rank": rank, "plan_reason": pick.reason}})
        for rank, pick in enumerate(latest_plan(pool), 1)
    ]
    samples_of(dataset).bulk_write([clearing, *ranking])


def show_duplicates(pool: Pool, dataset: fo.Dataset) -> None:
    writes = [UpdateMany({"duplicate_group": {"$gt": 0}}, {"$unset": {"duplicate_group": ""}})]
    for number, paths in enumerate(duplicate_groups(pool), 1):
        # In pieces, as one operation can't be larger than 16 MB.
        pieces = (paths[start : start + 10_000] for start in range(0, len(paths), 10_000))
        writes += [UpdateMany({"path": {"$in": piece}}, {"$set": {"duplicate_group": number}}) for piece in pieces]
    samples_of(dataset).bulk_write(writes)
