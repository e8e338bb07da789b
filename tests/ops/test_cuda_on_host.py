"""attention.cu, executed on the CPU and driven by the code that drives it on a GPU."""

import pytest
import torch

from mtdetr.ops import self_check, twin
from mtdetr.ops.arguments import Arguments, Variant, checked
from mtdetr.ops.cuda_kernels import Kernels

from .cases import GPU_DTYPES, Case, assert_correct, make_case, results, tiny, unusual, usual, with_wild_offsets

CPU = torch.device("cpu")
VARIANTS = [
    *(usual(dtype) for dtype in GPU_DTYPES),
    unusual(torch.float32),
    unusual(torch.bfloat16),
    tiny(torch.float16),
    Variant(torch.float16, heads=1, channels=48, levels=3, points=6),
]


@pytest.fixture(autouse=True)
def no_undefined_behaviour(capfd):
    yield
    assert "runtime error" not in capfd.readouterr().err


def run(launch, case):
    kernels, arguments = Kernels(launch), checked(*case.tensors, case.flat_shapes)
    return kernels.forward(arguments), *kernels.backward(arguments, case.grad_output)


@pytest.mark.parametrize(
    ("queries", "backward"), [(7, ["backward_scatter"]), (125, ["backward_link", "backward_gather"])], ids=str
)
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant)))
def test_output_and_gradients_match_float64(host_module, variant, queries, backward):
    launched = []

    def launch(name, *arguments):
        launched.append(name)
        host_module(variant).launch(name, *arguments)

    case = make_case(variant, queries=queries)
    assert_correct(run(launch, case), case)
    assert launched == ["forward", *backward]


def test_rounding_to_bfloat16_without_hardware_support_is_to_nearest(host_module):
    case = make_case(usual(torch.bfloat16))
    output = run(host_module(usual(torch.bfloat16)).launch, case)[0]
    # Truncation would miss half of them.
    assert (output == results(case, twin.deformable_attention)[0]).float().mean() > 0.99


@pytest.mark.parametrize("queries", [7, 70], ids=["decoder", "encoder"])
def test_samples_that_are_not_finite_count_as_outside(host_module, queries):
    wild, tame = with_wild_offsets(make_case(usual(torch.float32), batch=1, queries=queries))
    assert_correct(run(host_module(usual(torch.float32)).launch, wild), tame, count=4)


def test_batch_65(host_module):
    case = make_case(tiny(torch.float16), batch=65, queries=2, shapes=((1, 1),))
    assert_correct(run(host_module(tiny(torch.float16)).launch, case), case)


def test_the_last_image_of_a_batch_past_the_grid_limit(host_module):
    def launch_last_blocks(name, blocks, threads, arguments):
        assert blocks > 65_535
        host_module(tiny(torch.float16)).launch(name, blocks, threads, arguments, first_block=blocks - 4)

    case = make_case(tiny(torch.float16), batch=65_540, queries=2, shapes=((1, 2),))
    last = Case([tensor[-1:] for tensor in case.tensors], case.shapes, case.grad_output[-1:])
    assert_correct([result[-1:] for result in run(launch_last_blocks, case)], last)


def test_an_image_too_large_for_32_bit_indices_is_refused():
    _, *others = make_case(usual(torch.float16)).to("meta").tensors
    value = torch.empty(2, 4 * 2048 * 1024, 8, 32, dtype=torch.float16, device="meta")
    with pytest.raises(ValueError, match="too many for the CUDA kernels"):
        Kernels(launch=None).forward(Arguments(value, *others, ((2048, 1024),) * 4))


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant)))
def test_self_check_passes_in_any_mode_and_leaves_the_random_state_alone(host_module, variant):
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        self_check.verify(Kernels(host_module(variant).launch), variant, CPU)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("factor", [1.02, torch.nan])
@pytest.mark.parametrize(
    ("kernel", "argument", "result"),
    [
        ("forward", 4, "output"),
        ("backward_scatter", 5, "offsets gradient"),
        ("backward_scatter", 8, "value gradient"),
        ("backward_link", 6, "logits gradient"),
        ("backward_link", 7, "references gradient"),
        ("backward_gather", 3, "value gradient"),
    ],
)
def test_self_check_catches_a_fault_in_each_kernel(host_module, kernel, argument, result, factor):
    def faulty_launch(name, blocks, threads, arguments):
        host_module(tiny(torch.float16)).launch(name, blocks, threads, arguments)
        if name == kernel:
            arguments[argument].mul_(factor)

    with pytest.raises(self_check.SelfCheckError, match=f"the {result} is off"):
        self_check.verify(Kernels(faulty_launch), tiny(torch.float16), CPU)
