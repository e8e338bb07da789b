"""Runs mtdetr and its peers on the same inputs, checks that their outputs agree, and prints the ratios.

    python benchmarks/speed.py                    # the table of targets: on a GPU all of it, otherwise its CPU rows
    python benchmarks/speed.py everyday memory    # cold starts, large photos, PNG files, and memory as a pool grows
    python benchmarks/speed.py --tiny             # the GPU rows' code at toy sizes, on any device: a check, no measure

The peers are installed for this alone: pip install transformers deformops
"""

import argparse
import sys
import traceback
from importlib import import_module, metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peer import HAS_DEFORMOPS

from mtdetr.devices import choose_device

GROUPS = ("attention", "labelling", "training", "cpu", "everyday", "memory")
"""Each is a module `speed_NAME` with `rows(device, tiny, scratch)`."""
ON_A_GPU, ON_A_CPU = ("attention", "labelling", "training", "cpu"), ("attention", "cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"some of: {' '.join(GROUPS)}")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--device")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}")
    device = choose_device(options.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    peers = ["transformers", *["deformops"] * HAS_DEFORMOPS]
    print(hardware, *(f"{name} {metadata.version(name)}" for name in ("torch", *peers)), sep="; ")
    if device.type == "cuda" and not HAS_DEFORMOPS:
        print("deformops is not installed, so the best peer is missing and the ratios flatter mtdetr.")

    failed = []
    with TemporaryDirectory() as scratch:
        for group in options.groups or (ON_A_GPU if device.type == "cuda" or options.tiny else ON_A_CPU):
            Path(scratch, group).mkdir()
            try:
                for row in import_module(f"speed_{group}").rows(device, options.tiny, Path(scratch, group)):
                    print(row, flush=True)
            except Exception:  # Whoever has a GPU for minutes still gets the other rows.
                traceback.print_exc()
                failed.append(group)
            torch.cuda.empty_cache()
    if failed:
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
