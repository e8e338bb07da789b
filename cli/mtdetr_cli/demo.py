"""`demo`: the whole loop, on generated data."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mtdetr
import mtdetr_export
from mtdetr.text import slug
from mtdetr_cli.options import AsJson, Assignments, Device, command, show
from mtdetr_cli.training import ap_line

MARKER = ".mtdetr-demo"
CONFIG = """data: data
unlabeled: unlabeled
preset: small
time: 3m
schedule.supervised_share: 0.65
schedule.least_epochs: 0  # show both stages, however slow the machine
schedule.least_steps: 0
"""


def demo(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder to work in.")] = Path("mtdetr-demo"),
    time: Annotated[str, Option(metavar="3m", help="How long to train.")] = "3m",
    assignments: Assignments = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Train, export, pseudolabel and plan on a small generated data set."""
    from mtdetr.console import say, working
    from mtdetr.runs import RunFolder
    from mtdetr.settings import parse_assignments

    settings = parse_assignments(assignments or [])
    if folder.is_file() or (any(folder.glob("*")) and not (folder / MARKER).exists()):
        raise mtdetr.UserError(f"{folder} is in use, and the demo would write into it. Name a new or empty folder.")
    with working("Loading torch"):
        from mtdetr import train
        from mtdetr.data.drawing import contact_sheet, draw_result
        from mtdetr.data.synthetic import write_shapes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    # Its own config file keeps a ./mtdetr.yaml out of the demo, and lets `mtdetr train` work inside the folder.
    config = folder / "mtdetr.yaml"
    config.write_text(CONFIG, encoding="utf-8")
    write_shapes(folder, labelled=16, validation=24, unlabelled=80)

    name = f"demo-{slug(time, 'a-z0-9')}"  # Whoever stops the demo often tries again with a shorter time.
    say(f"1/4 Training for {time} on generated pictures of shapes")
    run = train(config=config, time=time, device=device, out=folder / "runs" / name, settings=settings)
    say("2/4 Exporting")
    exported = mtdetr_export.export(run)
    say("3/4 Soft-labelling the unlabelled images")
    pool = mtdetr.pseudolabel(folder / "unlabeled", run, folder / "pools" / name, device=device).pool
    say("4/4 Choosing what to annotate next")
    picks = mtdetr.plan(pool, budget=3)

    picture, report = folder / "predictions.jpg", RunFolder(run.path).report
    results = mtdetr.load(run, device=device).predict(sorted((folder / "unlabeled").glob("*.jpg"))[:6])
    contact_sheet([draw_result(result) for result in results], columns=3).save(picture, quality=88)
    next_command = command("review", pool)
    facts = {"run": run.path, "ap": run.ap, "supervised_ap": run.supervised_ap, "onnx": exported.path, "pool": pool}
    show(
        as_json,
        facts | {"plan": [asdict(pick) for pick in picks], "picture": picture, "next": next_command},
        "Annotate these next:",
        *(f"  {Path(pick.path).name}  {pick.reason}" for pick in picks),
        ap_line(run),
        f"Predictions: {picture}",
        f"Report:      {report}",
        f"ONNX model:  {exported.path}",
        f"Next: {next_command}",
    )
