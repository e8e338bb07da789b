"""The plugin's operators, which run in the App's server."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import fiftyone as fo
from bson import ObjectId
from fiftyone.operators import ExecutionContext, Operator, OperatorConfig, types

from mtdetr.data.formats.fiftyone_samples import unmarked_work
from mtdetr.data.formats.fiftyone_schema import INFO_KEY, RECHECK, REVIEWED
from mtdetr.data.labels import tally
from mtdetr.database import samples_of
from mtdetr.errors import UserError
from mtdetr.text import counted

FORMAT_NAMES = {"coco": "COCO", "yolo": "YOLO", "voc": "Pascal VOC"}


def mark_reviewed(dataset: fo.Dataset, ids: list[str]) -> int:
    """How many of `ids` are images of the dataset. Those of a view of patches are not."""
    samples, chosen = samples_of(dataset), {"_id": {"$in": list(map(ObjectId, ids))}}
    # `last_modified_at` stays: the App refuses to save an edit that it is still holding once that has changed.
    marked = samples.update_many(chosen, {"$addToSet": {"tags": REVIEWED}, "$set": {"image_changed": False}})
    samples.update_many(chosen, {"$pull": {"tags": RECHECK}})
    return marked.matched_count


def plan_next_batch(dataset: fo.Dataset, budget: int) -> int:
    from mtdetr.pool.planning import plan
    from mtdetr.pool.store import open_pool
    from mtdetr.review.lookup import datasets_of, taken_paths
    from mtdetr.review.workspace import show_plan

    if "pool" not in dataset.info[INFO_KEY]:
        raise UserError("This dataset doesn't know where its pool is. Open it with `mtdetr review` once.")
    pool = open_pool(dataset.info[INFO_KEY]["pool"])
    picks = plan(pool.path, budget=budget, reviewed=lambda pool: taken_paths(datasets_of(pool)))
    show_plan(pool, dataset)
    return len(picks)


def _with_related(dataset: fo.Dataset) -> list[fo.Dataset]:
    """Those that `mtdetr labels --reviewed` reads. The work outlasts its pool, so that may be gone."""
    from mtdetr.pool.store import open_pool
    from mtdetr.review.lookup import datasets_of

    with suppress(UserError):
        if (pool := dataset.info[INFO_KEY].get("pool")) and (found := datasets_of(open_pool(pool)))[:1] == [dataset]:
            return found
    return [dataset]


class _Ours(Operator):
    """Has a button on the datasets that `mtdetr review` made, and shows a user's mistake as a message."""

    icon: str
    place = types.Places.SAMPLES_GRID_ACTIONS
    asks = True

    def resolve_placement(self, context: ExecutionContext) -> types.Placement | None:
        if context.dataset is None or INFO_KEY not in context.dataset.info:
            return None
        return types.Placement(self.place, types.Button(label=self.config.label, icon=self.icon, prompt=self.asks))

    async def reporting(self, context: ExecutionContext, work: Callable[[], str]) -> bool:
        """Runs `work` beside the server's loop, so that edits are saved meanwhile. Says whether it went well."""
        try:
            if INFO_KEY not in context.dataset.info:
                raise UserError("This works on the datasets that `mtdetr review` made.")
            context.ops.notify(await asyncio.to_thread(work), variant="success")
        except (UserError, OSError) as error:
            context.ops.notify(str(error), variant="error")
            return False
        return True


class MarkReviewed(_Ours):
    icon, asks, place = "task_alt", False, types.Places.SAMPLES_VIEWER_ACTIONS

    @property
    def config(self) -> OperatorConfig:
        description = "The boxes of the open image, or of the selected ones, count as truth from now on"
        return OperatorConfig("mark_reviewed", "Mark reviewed", description, icon=self.icon)

    async def execute(self, context: ExecutionContext) -> None:
        """On the server's own loop: in a thread, it could fall between the reading and the saving of an edit."""
        ids = [context.current_sample] if context.current_sample else context.selected
        if not (marked := mark_reviewed(context.dataset, ids)):
            context.ops.notify("Open a whole image or select some first.", variant="warning")
            return
        context.ops.notify(f"Marked {counted(marked, 'image')} reviewed.", variant="success")
        if not context.current_sample:  # With an image open, the grid stays as it is, so that the arrow leads on.
            context.ops.clear_selected_samples()
            context.ops.reload_dataset()


class MarkSelectedReviewed(MarkReviewed):
    """The same with a button above the grid, since an operator has only one."""

    place = types.Places.SAMPLES_GRID_ACTIONS

    @property
    def config(self) -> OperatorConfig:
        return OperatorConfig("mark_selected_reviewed", "Mark selected reviewed", unlisted=True)


class PlanNextBatch(_Ours):
    icon = "playlist_add"

    @property
    def config(self) -> OperatorConfig:
        description = "Choose the images to annotate next, leaving out the reviewed ones"
        return OperatorConfig("plan_next_batch", "Plan the next batch", description, icon=self.icon)

    def resolve_input(self, context: ExecutionContext) -> types.Property:
        inputs = types.Object()
        inputs.int("budget", label="Images", default=50, min=1, required=True)
        return types.Property(inputs)

    async def execute(self, context: ExecutionContext) -> None:
        from mtdetr.review.workspace import TO_ANNOTATE

        def work() -> str:
            return f"Planned {counted(plan_next_batch(context.dataset, context.params['budget']), 'image')}."

        if await self.reporting(context, work):
            context.ops.set_view(name=TO_ANNOTATE)
            context.ops.reload_dataset()


class ExportReviewed(_Ours):
    icon = "file_download"

    @property
    def config(self) -> OperatorConfig:
        description = "Write the reviewed images and their boxes as label files"
        return OperatorConfig("export_reviewed", "Export reviewed labels", description, icon=self.icon)

    def resolve_input(self, context: ExecutionContext) -> types.Property:
        formats, inputs = types.RadioGroup(), types.Object()
        for name, label in FORMAT_NAMES.items():
            formats.add_choice(name, label=label)
        inputs.enum("format", formats.values(), label="Format", default="coco", required=True, view=formats)
        inputs.str("out", label="Folder", default=str(Path("reviewed").absolute()), required=True)
        return types.Property(inputs)

    async def execute(self, context: ExecutionContext) -> None:
        def work() -> str:
            from mtdetr.review.labels import write_reviewed

            datasets = _with_related(context.dataset)
            written = write_reviewed(datasets, context.params["format"], Path(context.params["out"]))
            left_out = f" Skipped: {tally(written.skipped)}." * bool(written.skipped)
            return f"Wrote {written.path}. {written.corrections}.{left_out} {unmarked_work(context.dataset)}".strip()

        await self.reporting(context, work)


OPERATORS = (MarkReviewed, MarkSelectedReviewed, PlanNextBatch, ExportReviewed)
