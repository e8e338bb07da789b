"""The op as its callers see it, on the CPU and, where there is one, on a GPU."""

import pytest
import torch

from mtdetr.ops import deformable_attention, twin

from .cases import GPU_DTYPES, assert_correct, make_case, results, tiny, unusual, usual, with_wild_offsets

OP = torch.ops.mtdetr.deformable_attention.default
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.mark.parametrize("queries", [7, 150], ids=["decoder", "encoder"])
@pytest.mark.parametrize("variant", [usual, unusual])
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
def test_output_and_gradients_match_float64(device, dtype, variant, queries):
    case = make_case(variant(dtype), queries=queries).to(device)
    assert_correct(results(case), case)


@pytest.mark.parametrize("function", [deformable_attention, twin.deformable_attention], ids=["op", "twin"])
def test_float64_is_exact(function):
    case = make_case(unusual(torch.float64))
    assert_correct(results(case, function), case)


def test_x_runs_across_a_row_and_half_a_pixel_outside_is_half_zero(device):
    value = torch.arange(1.0, 9.0, device=device).view(1, 8, 1, 1).expand(1, 8, 2, 8)  # rows 1 2 3 4 and 5 6 7 8
    references = torch.tensor([[5 / 8, 1 / 4, 1, 1], [1 / 4, 3 / 4, 1, 1], [1, 3 / 4, 1, 1], [2, 2, 1, 1]])
    offsets, logits = value.new_zeros(1, 4, 2, 1, 2, 2), value.new_zeros(1, 4, 2, 2)
    output = deformable_attention(value, offsets, logits, references.view(1, 4, 1, 4).to(device), [(2, 4)])
    assert output[0, :, 0].tolist() == pytest.approx([3, 5.5, 4, 0])


@pytest.mark.parametrize(("batch", "shape"), [(1, (1, 7)), (65, (7, 1)), (65_537, (1, 1))], ids=str)
def test_any_batch_and_thin_levels(device, batch, shape):
    case = make_case(tiny(torch.float32), batch=batch, queries=2, shapes=(shape,)).to(device)
    assert_correct(results(case), case)


@pytest.mark.parametrize(("batch", "queries"), [(0, 3), (2, 0)])
def test_empty_input(device, batch, queries):
    case = make_case(usual(torch.float32), batch=batch, queries=queries).to(device)
    output, *gradients = results(case)
    assert output.shape == (batch, queries, 256)
    for gradient, tensor in zip(gradients, case.tensors, strict=True):
        assert torch.equal(gradient, torch.zeros_like(tensor))


def strided(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("layout", [strided, misaligned])
def test_any_memory_layout(device, layout):
    case = make_case(usual(torch.bfloat16)).to(device)
    moved = case._replace(tensors=[layout(tensor) for tensor in case.tensors], grad_output=layout(case.grad_output))
    assert_correct(results(moved), case)


@pytest.mark.parametrize("queries", [7, 70], ids=["decoder", "encoder"])
def test_samples_that_are_not_finite_count_as_outside(device, queries):
    wild, tame = with_wild_offsets(make_case(usual(torch.float32), queries=queries))
    assert_correct(results(wild.to(device)), tame, count=4)


def test_nan_features_stay_nan_in_bfloat16(device):
    case = make_case(usual(torch.bfloat16)).to(device)
    case.tensors[0][0] = torch.nan
    output = deformable_attention(*case.tensors, case.shapes)
    assert output[0].isnan().all()
    assert output[1].isfinite().all()


def test_autocast_leaves_the_references_in_float32(device):
    case = make_case(usual(torch.bfloat16)).to(device)
    with torch.autocast(device, dtype=torch.bfloat16):
        assert_correct(results(case), case)


def test_other_inputs_are_cast_to_suit_the_value(device):
    case = make_case(usual(torch.bfloat16)).to(device)
    value, *others = case.tensors
    output = deformable_attention(value, *(tensor.double() for tensor in others), case.shapes)
    assert_correct([output], case, count=1)


@pytest.mark.parametrize(
    ("argument", "change", "message"),
    [
        (0, lambda value: value.flatten(2), "value must be"),
        (0, lambda value: value.long(), "value must be float16"),
        (0, lambda value: value[:, 1:], "hold 68 pixels, but value has 67"),
        (1, lambda offsets: offsets[:1], r"offsets must be \[2, 7, 8, 4, 4, 2\]"),
        (1, lambda offsets: offsets[..., :0, :], "L and P at least 1"),
        (2, lambda logits: logits[..., 1:], r"logits must be \[2, 7, 8, 16\]"),
        (2, lambda logits: logits.half(), "logits must be .*float32"),
        (3, lambda references: references[..., :2], r"references must be \[2, 7, 4, 4\]"),
        (4, lambda shapes: shapes[:-2], "each of 4 levels"),
        (4, lambda shapes: [-size for size in shapes], "positive height and width"),
    ],
)
def test_arguments_that_disagree_are_refused(argument, change, message):
    case = make_case(usual(torch.float32))
    arguments = [*case.tensors, case.flat_shapes]
    arguments[argument] = change(arguments[argument])
    with pytest.raises(ValueError, match=message):
        OP(*arguments)


def test_a_gradient_of_the_wrong_shape_is_refused():
    case = make_case(usual(torch.float32))
    with pytest.raises(ValueError, match="grad_output must be"):
        torch.ops.mtdetr.deformable_attention_backward(case.grad_output[:1], *case.tensors, case.flat_shapes)


def test_opcheck(device):
    case = make_case(usual(torch.float32)).to(device)
    backward = torch.ops.mtdetr.deformable_attention_backward.default
    torch.library.opcheck(backward, (case.grad_output, *case.tensors, case.flat_shapes))
    torch.library.opcheck(OP, (*(tensor.requires_grad_() for tensor in case.tensors), case.flat_shapes))


def test_compiles_without_a_graph_break(device):
    case = make_case(usual(torch.float32)).to(device)
    assert_correct(results(case, torch.compile(deformable_attention, fullgraph=True, backend="aot_eager")), case)


class OverFeatureMap(torch.nn.Module):
    def forward(self, features, offsets, logits, references):
        return deformable_attention(features.flatten(1, 2), offsets, logits, references, [features.shape[1:3]])


def test_exports_as_one_node_for_any_batch_height_and_width():
    def inputs(case):
        return case.tensors[0].unflatten(1, case.shapes[0]), *case.tensors[1:]

    batch, height, width = torch.export.dims("batch", "height", "width")  # export fails if the op constrains these
    dynamic = [{0: batch, 1: height, 2: width}, {0: batch}, {0: batch}, {0: batch}]
    program = torch.export.export(OverFeatureMap(), inputs(make_case(tiny(torch.float32))), dynamic_shapes=dynamic)
    program = program.run_decompositions()
    targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert targets.count(OP) == 1
    assert not [target for target in targets if "assert" in str(target)]

    other = make_case(tiny(torch.float32), batch=5, shapes=((11, 3),))
    assert_correct([program.module()(*inputs(other))], other, count=1)
