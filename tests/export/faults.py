"""A program that runs `mtdetr export --trt` with a fault at each step in turn, and prints what each attempt left.

Reading, verifying and building write no file, so each is done once and its result reused.
"""

import hashlib
import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import onnx
import torch

from mtdetr_cli.main import main as mtdetr
from mtdetr_export import exporting
from tests.faults import DONE, harm

SLOW = "read_detector choose_pictures in_half_precision with_every_rounding OnnxRuntime verify build_engine"


def remembered(function):
    results = []

    def first_result(*arguments):
        if not results:
            results.append(function(*arguments))
        return results[0]

    return first_result


def export(run, folder):
    with redirect_stdout(sys.stderr):
        return mtdetr(["export", "--trt", "--device", "cpu", "--model", run, "--out", str(Path(folder, "a.engine"))])


def files(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).glob("*")}


def main(run, traced, root, *cases):
    torch.set_num_threads(1)
    graph = onnx.load(traced)
    exporting.onnx_graph = lambda detector: graph
    for name in SLOW.split():
        setattr(exporting, name, remembered(getattr(exporting, name)))
    unbroken = Path(root, "after-older", "unbroken")  # as deep as the others, because a record says where the run is
    assert export(run, unbroken) == DONE
    report = {"older": files(Path(root, "older")), "unbroken": files(unbroken)}
    for case in cases:
        report[case] = [
            (ending, files(folder), export(run, folder), files(folder))
            for folder, ending in harm(partial(export, run), root, case)
        ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
