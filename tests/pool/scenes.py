"""Made-up pools whose embeddings and scores are known, for the tests of planning."""

from dataclasses import replace

import numpy as np

from tests.pool.pools import made_up_row

FEATURES = 64


def unit(vectors):
    return np.float32(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def scattered(count, seed=0):
    return unit(np.random.default_rng(seed).normal(size=(count, FEATURES)))


def around(centre, count, distance, seed=0):
    """At about this cosine distance from each other."""
    return unit(centre + np.sqrt(distance) * scattered(count, seed + 1000))


def row(path, embedding, uncertainty=0.5, cat=0.0, dog=0.0, objects=1):
    """Of three queries, `objects` have these scores."""
    made = made_up_row(path, uncertainty, embedding)
    probs = np.float32([[cat, dog, 1 - cat - dog]] * objects + [[0, 0, 1]] * (3 - objects))
    return replace(made, result=replace(made.result, probs=probs))


def rows(name, vectors, **facts):
    return [row(f"/{name}/{index}.jpg", vector, **facts) for index, vector in enumerate(vectors)]


def kinds(picks):
    return [pick.path.split("/")[1] for pick in picks]
