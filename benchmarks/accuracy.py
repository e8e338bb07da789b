"""What the second stage adds, beside a supervised control with the same number of steps.

python benchmarks/accuracy.py TRAIN.json VAL.json --label-count 50 --seeds 0 1 2 --variants control default

For each label subset the supervised stage is trained once, and every variant goes on from it. Each figure is the AP of
the last teacher, so nothing is selected on VAL. The same command again resumes, and prints what has finished.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import mtdetr
from mtdetr.runs import RunFolder
from mtdetr.settings import parse_assignments

RAW = {"teacher.temperature": 1, "teacher.pivot": 0.5, "loss.doubt": 0}
VARIANTS: dict[str, dict[str, Any]] = {
    "control": {"supervised_only": True},
    "default": {},
    "no-class-means": {"teacher.class_means": 0},
    "no-doubt": {"loss.doubt": 0},
    "no-mosaic": {"views.strong.mosaic": 0},
    "same-zoom": {"views.weak_zoom": [1, 1]},
    "unsharpened": RAW,
    "cross-entropy": RAW | {"loss.pseudo": "cross_entropy", "loss.unlabeled": 4},
    "cosine-keep-rate": {"teacher.cosine": True},
    "nms": {"teacher.nms": 0.5},
    **{f"hard-{score}": RAW | {"teacher.threshold": score} for score in (0.5, 0.7, 0.9)},
    "no-supervised-start": {"init": None},
}


def measure(options: argparse.Namespace, seed: int) -> dict[str, float]:
    folder = options.out / f"seed-{seed}"
    common = {"preset": options.preset, "val": str(options.val), "schedule.evaluations": 1}
    common |= parse_assignments(options.set)
    first = mtdetr.train(
        options.train,
        label_count=options.label_count,
        seed=seed,
        steps=options.first_steps,
        supervised_only=True,
        out=folder / "first-stage",
        settings=common | {"optimizer.decay_from": 1},
    )
    pool = folder / "unlabeled.txt"
    pool.write_text("\n".join(map(str, sorted(mtdetr.read_dataset(options.train).split("train").paths()))), "utf-8")
    scores = {"first stage": first.ap}
    for name in options.variants:
        settings = common | {"init": str(first), "schedule.supervised_share": 0} | VARIANTS[name]
        steps = options.second_steps + (0 if settings["init"] else options.first_steps)
        # Another seed, or the control would be shown the first stage's views again.
        labels, other_seed = RunFolder(first.path).labelled, seed + 1000
        scores[name] = mtdetr.train(
            labels, unlabeled=pool, seed=other_seed, steps=steps, out=folder / name, settings=settings
        ).ap
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--label-count", type=int, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["control", "default"])
    parser.add_argument("--first-steps", type=int, default=1000)
    parser.add_argument("--second-steps", type=int, default=1000)
    parser.add_argument("--preset", default="small")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    options = parser.parse_args()

    results = [measure(options, seed) for seed in options.seeds]
    print("| Variant |", " | ".join(f"Seed {seed}" for seed in options.seeds), "| Mean |")
    print("|---" * (len(results) + 2) + "|")
    for name in results[0]:
        scores = [result[name] for result in results]
        print(f"| {name} |", " | ".join(f"{score:.1f}" for score in [*scores, statistics.mean(scores)]), "|")


if __name__ == "__main__":
    main()
