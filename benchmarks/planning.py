"""Replays rounds of annotation, with the true labels in the annotator's place, against random choice.

python benchmarks/planning.py voc2007/train.json voc2007/val.json

Some images of TRAIN are set aside. They are the rounds' validation set, and strategies are chosen by the AP on them;
VAL is only reported. The same command again resumes, and prints what has finished. planning_models.py has the models.
"""

import argparse
import json
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from planning_models import SETTINGS, Bench
from scipy.stats import sem

from mtdetr.data.coco import read_coco
from mtdetr.files import write_text
from mtdetr.locations import Stamp
from mtdetr.pool.candidates import Summaries, read_candidates
from mtdetr.pool.choosing import Knowledge, choose
from mtdetr.pool.manifest import Manifest
from mtdetr.pool.rows import Row
from mtdetr.pool.store import open_pool
from mtdetr.pool.writer import writing
from mtdetr.settings import merge, parse_assignments
from mtdetr.training.evaluation import score

STRATEGIES = "random", "plan", "coverage", "uncertainty"
"""All but random start from the same first batch. Then `coverage` ignores the model's predictions, and `uncertainty`
takes the most uncertain images that differ."""


def blank(images):
    """As before there is a model."""
    return replace(images, scores=0 * images.scores, uncertainty=0 * images.uncertainty)


def most_uncertain(images, count):
    """Of five times as many, each time the greatest uncertainty times distance from the earlier picks."""
    images = images[np.argsort(-images.uncertainty)[: 5 * count]]
    rows, distance = [0], np.inf
    while len(rows) < count:
        distance = np.minimum(distance, 1 - images.embeddings @ images.embeddings[rows[-1]])
        rows.append((images.uncertainty * distance).argmax())
    return images.paths[rows].tolist()


def first_batch(bench, paths, count):
    nothing = np.zeros(len(paths), np.float32)
    names = np.array(list(map(str, paths)), object)
    images = Summaries(names, bench.embeddings(paths), nothing, nothing[:, None], nothing, nothing)
    knowledge = Knowledge(images[:0], images[:0], nothing[:1], nothing[:1])
    return [names[choice.row] for choice in islice(choose(images, knowledge), count)]


def next_batch(strategy, model, evaluation, paths, labelled, count):
    with TemporaryDirectory() as folder:
        card = model.card.model_copy(update={"thresholds": evaluation.thresholds, "fingerprint": "benchmark"})
        with writing(Path(folder), Manifest.for_model(card, None)) as writer:
            for _, result in model.stream(paths):
                writer.add(Row.from_result(result.path, Stamp(0, 0), result, None))
        candidates, known = read_candidates(open_pool(folder), count, set(map(str, labelled.paths())))
    if strategy == "uncertainty":
        return most_uncertain(candidates.images, count)
    images = blank(candidates.images) if strategy == "coverage" else candidates.images
    shown = [np.unique(example.labels[~example.crowd]) for example in labelled.examples]
    images_with = np.bincount(np.concatenate(shown), minlength=len(labelled.classes))
    knowledge = Knowledge(known, known[:0], np.float32(images_with), np.float32(list(evaluation.per_class.values())))
    return [images.paths[choice.row] for choice in islice(choose(images, knowledge), count)]


class Replay:
    def __init__(self, options):
        self.options = options
        train, self.val = read_coco(options.train), read_coco(options.val).sample(options.val_images)
        order = np.random.default_rng(0).permutation(len(train.examples))
        self.aside = train.subset(sorted(order[: options.aside]))
        self.pile = train.subset(sorted(order[options.aside :][: options.pile]))
        everything = replace(train, examples=self.pile.examples + self.aside.examples + self.val.examples)
        self.bench = Bench(everything, options.out / "maps", merge(SETTINGS, parse_assignments(options.set)))

    def measured(self, labelled, seed):
        model = self.bench.train(labelled, self.options.steps, seed)
        evaluation = score(model, self.aside)
        figures = {"images": len(labelled.examples), "boxes": sum(labelled.box_counts()), "aside": evaluation.ap}
        return model, evaluation, figures | {"val": score(model, self.val).ap}

    def of_seed(self, seed):
        """For each strategy, the figures of each round. A seed has its own pool, and its own random numbers."""
        options = self.options
        pool = self.pile.subset(np.random.default_rng(seed).permutation(len(self.pile.examples))[: options.pool])
        paths = [example.path for example in pool.examples]
        row_of = {str(path): row for row, path in enumerate(paths)}
        sizes, start = options.sizes, None

        def rounds(strategy):
            nonlocal start
            if strategy == "random":
                return [self.measured(pool.subset(range(size)), seed)[2] for size in sizes]
            rows = [row_of[path] for path in first_batch(self.bench, paths, sizes[0])]
            start = start or self.measured(pool.subset(rows), seed)
            done = [start]
            for size in sizes[1:-1]:
                picks = next_batch(strategy, *done[-1][:2], paths, pool.subset(rows), size - len(rows))
                rows += [row_of[path] for path in picks]
                done.append(self.measured(pool.subset(rows), seed))
            return [figures for *_, figures in done]

        results = {}
        for strategy in dict.fromkeys(["random", *options.strategies]):
            file = options.out / options.train.resolve().parent.name / f"seed-{seed}-{strategy}.json"
            if not file.exists():
                write_text(file, json.dumps(rounds(strategy)))
            results[strategy] = json.loads(file.read_text())
        return results


def line_through(rounds, unit):
    """AP as a straight line in the logarithm of the images or boxes, which is less noisy than joining the points."""
    return np.polynomial.Polynomial.fit(np.log([each[unit] for each in rounds]), [each["val"] for each in rounds], 1)


def with_error(gains):
    return f"{np.mean(gains):+.1f}" + (f" ± {sem(gains):.1f}" if len(gains) > 1 else "")


def against_random(rounds, place, randoms):
    """The gains at equal images and at equal boxes, and the share of random's images that is saved at equal AP."""
    pairs = list(zip(rounds, randoms, strict=True))
    by_images = [own["val"] - random[place]["val"] for own, random in pairs]
    by_boxes = [own["val"] - line_through(random, "boxes")(np.log(own["boxes"])) for own, random in pairs]
    line = line_through([each for random in randoms for each in random], "images")
    [needed] = np.exp((line - np.mean([own["val"] for own in rounds])).roots())
    return with_error(by_images), with_error(by_boxes), f"{1 - rounds[0]['images'] / needed:.0%}"


def report(results):
    print("| Strategy | Images | Boxes | AP, aside | AP | By seed | Gain, equal images | Equal boxes | Images saved |")
    print("|---" * 9 + "|")
    randoms = [result["random"] for result in results]
    for strategy in results[0]:
        for place, rounds in enumerate(zip(*(result[strategy] for result in results), strict=True)):
            if place or strategy in ("random", "plan"):
                mean = {key: np.mean([each[key] for each in rounds]) for key in rounds[0]}
                cells = [strategy, *(f"{mean[key]:.0f}" for key in ("images", "boxes"))]
                cells += [
                    f"{mean['aside']:.1f}",
                    f"{mean['val']:.1f}",
                    " ".join(f"{each['val']:.1f}" for each in rounds),
                ]
                cells += ["", "", ""] if strategy == "random" else against_random(rounds, place, randoms)
                print("|", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[35, 70, 105, 150], help="after each round; the last for random alone"
    )
    parser.add_argument("--aside", type=int, default=300, help="images of TRAIN to set aside")
    parser.add_argument("--pile", type=int, default=1200, help="images of TRAIN that the pools are drawn from")
    parser.add_argument("--pool", type=int, default=800, help="images in each seed's pool")
    parser.add_argument("--val-images", type=int, default=600)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/planning"), help="use another for other options")
    options = parser.parse_args()
    replay = Replay(options)
    report([replay.of_seed(seed) for seed in options.seeds])


if __name__ == "__main__":
    main()
