"""`export`, `serve` and `doctor`: the commands that put a model to work elsewhere."""

from dataclasses import asdict
from typing import Annotated, Literal

from typer import Exit, Option

import mtdetr
from mtdetr_cli.options import AsJson, Device, ModelName, RuntimeName, show


def export(
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A run folder, a model file, or a transformers folder or hub name. Default: the newest run.",
        ),
    ] = None,
    trt: Annotated[bool, Option("--trt", help="Build a TensorRT engine too, and print its path.")] = False,
    precision: Annotated[
        Literal["fp32", "fp16"] | None, Option(metavar="fp32|fp16", help="Default: fp32 for ONNX, fp16 for an engine.")
    ] = None,
    out: Annotated[str | None, Option(metavar="PATH", help="A file or a folder. Default: exports/ in the run.")] = None,
    images: Annotated[str | None, Option(metavar="IMAGES", help="Verify on these. Default: the run's samples.")] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Images in a batch of the engine. Default: by image size.")
    ] = None,
    device: Annotated[str | None, Option(metavar="cuda:N", help="The engine's GPU. Default: the first.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a model as ONNX or a TensorRT engine, verify it, and print its path."""
    from mtdetr.console import say, working

    with working("Loading torch"):
        from mtdetr_export import export
    exported = export(model, out=out, images=images, precision=precision, trt=trt, batch_size=batch_size, device=device)
    show(as_json, asdict(exported), str(exported.path))
    if model is None and out is None and not as_json:  # On stderr, so that stdout is the path alone.
        say("Next: mtdetr pseudolabel IMAGES")


def serve(
    model: ModelName = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs $MTDETR_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="The port to listen on; 0 takes any free one.")] = 8000,
    runtime: RuntimeName = None,
    device: Device = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="The most images in a batch. Default: by device and size.")
    ] = None,
    max_queue: Annotated[int, Option(metavar="N", help="The most requests under way; more get 503.")] = 128,
    max_upload: Annotated[float, Option(metavar="MB", help="The largest image; a larger one gets 413.")] = 32,
    as_json: AsJson = False,
) -> None:
    """Answer HTTP requests with detections or soft labels, batching those that arrive together."""
    server = mtdetr.serve(
        model,
        host=host,
        port=port,
        runtime=runtime,
        device=device,
        batch_size=batch_size,
        max_queue=max_queue,
        max_upload=max_upload,
        wait=False,
    )
    loaded = server.model
    authorization = ' -H "Authorization: Bearer $MTDETR_TOKEN"' if server.needs_token else ""
    show(
        as_json,
        {"url": server.url, "model": loaded.source, "runtime": loaded.runtime.name, "device": loaded.runtime.device},
        f"Serving at {server.url} until Ctrl-C.",
        f"Try: curl{authorization} --data-binary @image.jpg {server.url}/predict",
    )
    server.wait()


def doctor(as_json: AsJson = False) -> None:
    """Say which devices, runtimes and database work here, and how to fix each that doesn't."""
    from mtdetr.console import working

    with working("Loading torch"):
        from mtdetr.doctor import examine
    findings = examine()
    width = max(len(finding.name) for finding in findings)
    lines = []
    for finding in findings:
        lines.append(f"{'ok' if finding.ok else 'no'}  {finding.name:{width}}  {finding.detail}")
        if finding.fix:
            lines.append(f"    {'':{width}}  Fix: {finding.fix}")
    show(as_json, {"checks": [asdict(finding) for finding in findings]}, *lines)
    if any(finding.required and not finding.ok for finding in findings):
        raise Exit(1)
