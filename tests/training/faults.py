"""A program that trains again and again, each time in a fork that meets a fault at another step, and resumes."""

import json
import sys
from pathlib import Path

import torch

import mtdetr
from mtdetr_cli.main import main
from tests.faults import harm

STORED = Path(__file__).parents[1] / "version_1"
EVERY = 11
"""A prime, so that it meets the writing of a file at each of its steps."""


def train(folder):
    return main(["train", "--config", str(STORED / "run" / "config.yaml"), "--steps", "4", "--out", str(folder)])


if __name__ == "__main__":
    torch.set_num_threads(1)
    root, *cases = sys.argv[1:]
    train(Path(root, "unbroken"))
    endings = {case: dict(harm(train, root, case, EVERY)) for case in cases}
    for folder in (folder for left in endings.values() for folder in left):
        for file in Path(folder).glob("*.json"):
            json.loads(file.read_bytes())
        if Path(folder, "teacher.safetensors").exists():
            mtdetr.load(folder, device="cpu")
        train(folder)
    Path(root, "endings.json").write_text(json.dumps(endings))
