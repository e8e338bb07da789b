"""`train` and `eval`: the commands that lead from labels to a model."""

import os
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import mtdetr
from mtdetr.text import counted
from mtdetr_cli.options import AsJson, Assignments, Device, ModelName, RuntimeName, command, percent, show, table


def train(
    data: Annotated[
        list[str] | None,
        Argument(
            metavar="DATA",
            help="COCO, Pascal VOC or YOLO labels: files, folders, or fiftyone:DATASET. An image that is in two has "
            "the boxes of the later. Default: `data` in ./mtdetr.yaml, or ./data.",
        ),
    ] = None,
    unlabeled: Annotated[
        list[str] | None, Option(metavar="DIR", help="Unlabelled images: a folder, glob or list file. Repeatable.")
    ] = None,
    val: Annotated[
        str | None, Option(metavar="DATA", help="Validation labels. Default: DATA's own, or a holdout.")
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="default|small|paper", help="Default: `default` on a GPU, `small` without one.")
    ] = None,
    init: Annotated[
        str | None,
        Option(metavar="MODEL", help="Start from a run, a model file, or a transformers folder or hub name."),
    ] = None,
    label_count: Annotated[
        int | None, Option(metavar="N", help="Keep N labelled images at random, and treat the rest as unlabelled.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="S", help="For every random choice. Default: 0.")] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Train for N steps in all. Default: by the number of labelled images.")
    ] = None,
    time: Annotated[str | None, Option(metavar="30m", help="Train for this long in all: 90s, 30m, 1h30m.")] = None,
    supervised_only: Annotated[bool, Option("--supervised-only", help="Use no unlabelled images.")] = False,
    out: Annotated[str | None, Option(metavar="RUN", help="The run folder. Default: a new one under ./runs.")] = None,
    config: Annotated[str | None, Option(metavar="FILE", help="YAML settings. Default: ./mtdetr.yaml.")] = None,
    assignments: Assignments = None,
    device: Device = None,
    devices: Annotated[int | None, Option(metavar="N", help="Share each batch among N GPUs of this machine.")] = None,
    as_json: AsJson = False,
) -> None:
    """Train on the labels, then on unlabelled images too. The same command again resumes."""
    from mtdetr.console import working
    from mtdetr.runs import RunFolder
    from mtdetr.settings import parse_assignments

    settings = parse_assignments(assignments or [])
    with working("Loading torch"):
        from mtdetr import train
    run = train(
        data,
        unlabeled=unlabeled,
        val=val,
        preset=preset,
        init=init,
        label_count=label_count,
        seed=seed,
        steps=steps,
        time=time,
        supervised_only=supervised_only or None,
        device=device,
        devices=devices,
        out=out,
        config=config,
        settings=settings,
    )
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":  # under torchrun, one process reports
        return
    corrections = run.corrections and asdict(run.corrections)
    show(
        as_json,
        {"run": run.path, "ap": run.ap, "supervised_ap": run.supervised_ap, "corrections": corrections},
        ap_line(run),
        f"Report: {RunFolder(run.path).report}",
        f"Next: {command('export') if out is None else command('export', '--model', run)}",
    )


def ap_line(run: "mtdetr.Run") -> str:
    if run.ap is None:
        return "Trained. With no validation data there is no AP."
    before = (
        "" if run.supervised_ap in (None, run.ap) else f" ({percent(run.supervised_ap)} after the supervised stage)"
    )
    return f"AP {percent(run.ap)}{before}."


def evaluate(
    data: Annotated[
        str | None,
        Argument(
            metavar="DATA",
            help="A label file or a folder; a run here stands for --model. Default: the run's validation images.",
        ),
    ] = None,
    model: ModelName = None,
    runtime: RuntimeName = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Score a model: COCO AP, overall and per class."""
    result = mtdetr.evaluate(data, model, runtime=runtime, device=device)
    show(
        as_json,
        {"ap": result.ap, "ap50": result.ap50, "per_class": result.per_class, "images": result.images},
        f"AP {percent(result.ap)}, AP50 {percent(result.ap50)}, on {counted(result.images, 'image')}.",
        *table(["class", "AP"], [[name, percent(ap)] for name, ap in result.per_class.items()]),
    )
