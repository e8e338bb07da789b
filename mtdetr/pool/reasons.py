"""Says why each image was chosen, and how many boxes it is likely to need."""

from collections.abc import Iterator

import numpy as np

from mtdetr.pool.candidates import Candidates, Summaries
from mtdetr.pool.choosing import Choice, Knowledge, class_evidence
from mtdetr.pool.duplicates import nearest
from mtdetr.pool.history import History
from mtdetr.pool.manifest import Manifest
from mtdetr.pool.plans import Pick
from mtdetr.pool.survey import is_survey
from mtdetr.text import counted

NOTABLE_EVIDENCE = 0.1
NOTABLE_UNCERTAINTY = 0.75
"""The share of the pool that is more certain."""
FEWEST_TO_CALIBRATE = 5


def estimated_boxes(images: Summaries, knowledge: Knowledge, history: History) -> np.ndarray:
    """A few-label model is too unsure for its thresholds to count well, so its scores are scaled to the true counts."""
    for known, labels in ((knowledge.validation, history.validation), (knowledge.labelled, history.labelled)):
        known = known[np.array([path in labels for path in known.paths], bool)]
        if len(known) >= FEWEST_TO_CALIBRATE and known.mass.any():
            return np.rint(images.mass * sum(len(labels[path]) for path in known.paths) / known.mass.sum())
    return images.detections


def _represented(candidates: Candidates, chosen: Summaries, knowledge: Knowledge) -> np.ndarray:
    """For each pick, how many images of the pool are more like it than like any other pick or labelled image."""
    sample = candidates.images.embeddings[: candidates.sampled]
    owners, _ = nearest(sample, np.concatenate([chosen.embeddings, knowledge.labelled.embeddings]))
    counts = np.bincount(owners, minlength=len(chosen))[: len(chosen)]
    return np.rint(counts * candidates.total / max(candidates.sampled, 1))


def _class_clause(label: int, score: float, manifest: Manifest, history: History, images_with: np.ndarray) -> str:
    name, known = manifest.classes[label], [ap for ap in history.ap.values() if ap is not None]
    facts = [f"score {score:.2f}"]
    if history.labelled and images_with[label] < np.median(images_with):
        facts.append(f"rare: in {counted(images_with[label], 'training image')}")
    if (ap := history.ap.get(name)) is not None and ap < np.median(known):
        facts.append(f"weak: AP {ap:.0f}")
    return f"may show {name} ({', '.join(facts)})"


def explain(
    choices: list[Choice], candidates: Candidates, knowledge: Knowledge, history: History, manifest: Manifest
) -> Iterator[Pick]:
    images, rows = candidates.images, np.array([choice.row for choice in choices], int)
    chosen, evidence = images[rows], class_evidence(images.scores)[rows]
    represented, boxes = _represented(candidates, chosen, knowledge), estimated_boxes(chosen, knowledge, history)
    ranks = np.searchsorted(np.sort(images.uncertainty[: candidates.sampled]), chosen.uncertainty)
    images_with = history.images_with(len(manifest.classes))
    for place, (_, label, is_near_duplicate) in enumerate(choices):
        if is_near_duplicate:
            clauses = ["much like another pick or a labelled image, but no copy, and nothing else is left"]
        elif represented[place] > 1:
            # Two digits, because a large pool's count comes from a sample.
            clauses = [f"stands for {int(float(f'{represented[place]:.2g}')):,} similar images"]
        else:
            clauses = ["unlike the other picks and anything labelled"]
        if evidence[place, label] >= NOTABLE_EVIDENCE:
            clauses.append(_class_clause(label, chosen.scores[place, label], manifest, history, images_with))
        if (share := ranks[place] / max(candidates.sampled, 1)) >= NOTABLE_UNCERTAINTY:
            clauses.append(f"more uncertain than {min(int(100 * share), 99)}% of the pool")
        yield Pick(chosen.paths[place], "; ".join(clauses), None if is_survey(manifest) else int(boxes[place]))
