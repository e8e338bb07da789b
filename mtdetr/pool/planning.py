"""Chooses the images to annotate next, from a pool or, before there is a model, from the images themselves."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mtdetr.console import progress, say
from mtdetr.data.listing import LIST_SUFFIXES
from mtdetr.errors import UserError
from mtdetr.locations import AnyPath, Location, is_address, locate
from mtdetr.pool.candidates import Candidates, Summaries, read_candidates
from mtdetr.pool.choosing import Knowledge, choose
from mtdetr.pool.duplicates import RADIUS_LIMITS, nearest
from mtdetr.pool.history import History, run_of
from mtdetr.pool.known import named_images, summaries_of
from mtdetr.pool.manifest import MANIFEST_NAME
from mtdetr.pool.plans import LIST_NAME, Pick, store_plan, write_list
from mtdetr.pool.reasons import explain
from mtdetr.pool.store import Pool, PoolSource, open_filled_pool
from mtdetr.pool.survey import is_survey, sample_images, survey, survey_model
from mtdetr.runs import RUNS, RunFolder
from mtdetr.runtimes.loading import load_fastest
from mtdetr.runtimes.model import Model
from mtdetr.text import counted

LARGEST_PLAN = 10_000


class Plan(list[Pick]):
    """The picks, best first."""

    def __init__(self, picks: Iterable[Pick], pool: Location, file: Location | None) -> None:
        super().__init__(picks)
        self.pool = pool
        self.file = file
        """The plain list of their paths; None if the pool can't be written and no other place was named."""


def plan(
    pool: PoolSource | None = None,
    *,
    budget: int,
    exclude: AnyPath | Iterable[AnyPath] = (),
    out: AnyPath | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    reviewed: Callable[[Pool], Collection[str]] = lambda pool: (),
) -> Plan:
    """`mtdetr.plan`, but told by `reviewed` which of a pool's images people have finished."""
    if budget < 1:
        raise UserError(f"--budget must be 1 or more, not {budget}.")
    file = None if out is None else _list_file(out)
    excluded = named_images(exclude)
    backbone = cache(partial(survey_model, settings or {}, device))
    opened, stale = _open(pool, budget, len(excluded), backbone)
    if settings and not is_survey(opened.manifest):
        raise UserError(f"--set chooses the backbone for a folder of images, and {opened.path} has its model already.")
    excluded.update(reviewed(opened))
    run = None if is_survey(opened.manifest) else run_of(opened)
    history = History.of(run) if run else History()
    _mention_history(opened, run, history, excluded)

    known = {*excluded, *history.labelled, *history.validation}
    candidates, rows = read_candidates(opened, budget, known | stale)
    outside = summaries_of(known.difference(rows.paths), opened, partial(_model_of, opened, run, backbone, device))
    knowledge = _knowledge(Summaries.joined([rows, *outside]), excluded, history, opened)
    candidates = _still_there(candidates)
    if not is_survey(opened.manifest):  # A pool doesn't know if its labelling was stopped, but this count shows it.
        say(f"Choosing among {counted(candidates.total, 'image')} of {opened.path}.")
    choices = []
    with progress("Choosing", min(budget, len(candidates.images)), "images") as bar:
        for choice in islice(choose(candidates.images, knowledge), min(budget, len(candidates.images))):
            choices.append(choice)
            bar.advance()
    picks = list(explain(choices, candidates, knowledge, history, opened.manifest))
    if len(picks) < budget:
        say(f"Found {counted(len(picks), 'image')} to annotate, not {budget:,}: any others are labelled or are copies.")

    stored = store_plan(opened, picks)
    if file is not None:
        write_list(picks, file)
    return Plan(picks, opened.path, file or (opened.path / LIST_NAME if stored else None))


def _list_file(out: AnyPath) -> Location:
    file = locate(out)
    if Path(file.name).suffix.lower() not in LIST_SUFFIXES or (file.exists() and not file.is_file()):
        raise UserError(f"--out names the list of images to write, such as next.txt, and {file} can't be one.")
    return file


def _open(
    source: PoolSource | None, budget: int, excluded: int, backbone: Callable[[], Model]
) -> tuple[Pool, set[str]]:
    """Also returns the rows that an earlier survey made of images which `source` no longer names."""
    if source is None or (locate(source) / MANIFEST_NAME).is_file():
        pool = open_filled_pool(source)
        _refuse_too_many(budget, pool.count)
        return pool, set()
    if RunFolder.around(Path(source).expanduser()):
        raise UserError(
            f"{os.fspath(source)} is a run's model, not a pool. Run `mtdetr pseudolabel IMAGES` with it as --model, "
            "and then plan from that pool."
        )
    paths = sample_images(source, budget + excluded)
    _refuse_too_many(budget, lambda: len(paths))
    say(f"Choosing by the pretrained backbone alone, among {counted(len(paths), 'image')}.")
    if any(RUNS.glob("*/run.json")):
        say("To have your trained model choose, run `mtdetr pseudolabel` on the images, and then plan from its pool.")
    pool = survey(source, paths, backbone())
    return pool, {path for batch in pool.batches(["path"]) for path in batch["path"].to_pylist()}.difference(paths)


def _refuse_too_many(budget: int, count: Callable[[], int]) -> None:
    if budget > LARGEST_PLAN and count() > LARGEST_PLAN:
        raise UserError(f"A plan holds up to {LARGEST_PLAN:,} images. Annotate those, train, and plan again.")


def _mention_history(pool: Pool, run: RunFolder | None, history: History, excluded: set[str]) -> None:
    if run is not None:
        counts = f"{len(history.labelled):,} training and {len(history.validation):,} validation images"
        say(f"Leaving out the {counts} of {run.path}, and their near-duplicates.")
    elif not is_survey(pool.manifest) and not excluded:
        say("The run that made this pool was not found. Name the images that are labelled already with --exclude.")
    if more := len(excluded.difference(history.labelled, history.validation)):
        say(f"Leaving out {counted(more, 'reviewed or excluded image')}.")


def _model_of(pool: Pool, run: RunFolder | None, backbone: Callable[[], Model], device: str | None) -> Model | None:
    source = run.path if run else pool.manifest.model
    if is_survey(pool.manifest):
        model = backbone()
    elif source is not None and Path(source).exists():
        model = load_fastest(source, device=device)
    else:
        return None
    return model if model.card.fingerprint == pool.manifest.fingerprint else None


def _knowledge(known: Summaries, excluded: set[str], history: History, pool: Pool) -> Knowledge:
    def among(paths: Collection[str]) -> Summaries:
        return known[np.array([path in paths for path in known.paths], bool)]

    manifest = pool.manifest
    untrained = excluded.difference(history.labelled, history.validation)
    # For images that the model has not been trained on yet, its detections stand in for their labels.
    fresh = among(untrained)
    # `labels --reviewed` copies images, so the run may know one under another path.
    fresh = fresh[nearest(fresh.embeddings, among(history.labelled).embeddings)[1] > min(RADIUS_LIMITS)]
    images_with = history.images_with(len(manifest.classes)) + (fresh.scores >= manifest.thresholds).sum(0)
    ap = np.array([history.ap.get(name) for name in manifest.classes], np.float32)
    labelled = among(untrained.union(history.labelled))
    return Knowledge(labelled, among(history.validation), images_with.astype(np.float32), ap)


def _still_there(candidates: Candidates) -> Candidates:
    """Without images that have been deleted. If all are missing, the pool may be from elsewhere, and all stay."""
    there = np.array([is_address(path) or os.access(path, os.F_OK) for path in candidates.images.paths], bool)
    if there.all():
        return candidates
    if not there.any():
        say(
            f"The pool's images are not on this machine, such as {candidates.images.paths[0]}. The plan has those "
            "paths.\nIf the images have moved, run `mtdetr pseudolabel` on their new place, and plan again."
        )
        return candidates
    say(f"Leaving out images that are gone, such as {candidates.images.paths[~there][0]}.")
    sampled = int(there[: candidates.sampled].sum())
    return Candidates(candidates.images[there], sampled, round(candidates.total * sampled / candidates.sampled))
