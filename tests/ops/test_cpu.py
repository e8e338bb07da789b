"""What is particular to the CPU kernels: threads, repeatability and start-up."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mtdetr.ops import deformable_attention

from .cases import make_case, results, usual


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def identical(left, right):
    return all(torch.equal(one, other) for one, other in zip(left, right, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_do_not_depend_on_the_number_of_threads(set_threads, dtype):
    case = make_case(usual(dtype), batch=3, queries=101)
    set_threads(1)
    alone = results(case)
    for threads in (2, 5):
        set_threads(threads)
        assert identical(results(case), alone)


def test_python_threads_can_call_at_once():
    cases = [make_case(usual(torch.float32), queries=queries) for queries in (50, 100, 150)] * 4
    with ThreadPoolExecutor(3) as executor:
        together = list(executor.map(results, cases))
    assert all(identical(result, results(case)) for result, case in zip(together, cases, strict=True))


def test_bfloat16_is_float32_rounded_as_torch_rounds():
    case = make_case(usual(torch.bfloat16), queries=100)
    wide = deformable_attention(*(tensor.float() for tensor in case.tensors), case.shapes)
    assert torch.equal(deformable_attention(*case.tensors, case.shapes), wide.bfloat16())


def test_numba_is_imported_on_first_use_and_its_code_is_cached(tmp_path):
    script = """
import sys, torch
from mtdetr.ops import deformable_attention
assert "numba" not in sys.modules and "cuda.core" not in sys.modules
shapes = (1, 1, 1, 1), (1, 1, 1, 1, 1, 2), (1, 1, 1, 1), (1, 1, 1, 4)
output = deformable_attention(*(torch.full(shape, 0.5) for shape in shapes), [(1, 1)])
from mtdetr.ops import arguments, cpu_kernels
print(output.item(), cpu_kernels.forward(arguments.Variant(torch.float32, 1, 1, 1, 1)).cache_hits)
"""
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    runs = [subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in range(2)]
    assert [run.split() for run in runs] == [["0.28125", "0"], ["0.28125", "1"]]
