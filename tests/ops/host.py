"""Runs CUDA source on the CPU, behind the same `launch` as a GPU."""

import ctypes
import re
import subprocess
from pathlib import Path

import torch

STATUS = {1: "the arguments do not match the kernel's parameters", 2: "threads diverged at a shuffle or barrier"}
MARGIN = 1 << 14
POISON = 0xFF  # NaN in every float format


class HostModule:
    def __init__(self, source, folder):
        # The sanitiser reports misaligned vector accesses, which a GPU faults on, and integer overflow.
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fsanitize=undefined"]
        halves = "using namespace half;\n" if "#define FLOAT16 1" in source else ""
        active = subprocess.check_output(["g++", "-E", "-x", "c++", "-"], input=source, text=True)
        exports = "".join(f"EXPORT_KERNEL({name})\n" for name in re.findall(r"__global__ .* void (\w+)\(", active))
        (folder / "kernels.cpp").write_text(halves + source + exports)
        shim = Path(__file__).with_name("warp.h")
        subprocess.run(["g++", *flags, "-include", shim, "kernels.cpp", "-o", "kernels.so"], cwd=folder, check=True)
        self.library = ctypes.CDLL(str(folder / "kernels.so"))

    def launch(self, name, blocks, threads, arguments, first_block=0):
        """Each tensor is moved between poisoned margins, where a stray read gives NaN and a stray write is seen."""
        buffers = {index: with_margins(item) for index, item in enumerate(arguments) if torch.is_tensor(item)}
        values = [buffers[i].data_ptr() + MARGIN if i in buffers else item for i, item in enumerate(arguments)]
        count = len(values)
        pointers = (ctypes.c_bool * count)(*(index in buffers for index in range(count)))
        function = getattr(self.library, f"launch_{name}")
        status = function(first_block, blocks, threads, count, (ctypes.c_int64 * count)(*values), pointers)
        assert status == 0, STATUS[status]
        for index, buffer in buffers.items():
            margins = torch.cat([buffer[:MARGIN], buffer[-MARGIN:]])
            assert (margins == POISON).all(), f"{name} wrote outside its argument {index}"
            as_bytes(arguments[index]).copy_(buffer[MARGIN:-MARGIN])


def as_bytes(tensor):
    return tensor.view(-1).view(torch.uint8)


def with_margins(tensor):
    margin = torch.full((MARGIN,), POISON, dtype=torch.uint8)
    return torch.cat([margin, as_bytes(tensor), margin])
