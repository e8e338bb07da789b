"""The assignment op, and assignment.cu executed on the CPU, against brute force and scipy."""

import math
import shutil
from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mtdetr.ops import assign, assignment, cuda
from mtdetr.ops.assignment import by_kernel, by_scipy, is_as_good, verify
from mtdetr.ops.self_check import SelfCheckError

from .host import HostModule

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("running CUDA source on the host needs g++")
    return HostModule(assignment.source(), tmp_path_factory.mktemp("host"))


def problem(targets, queries, seed=0, kind="boxes", layers=1, images=2):
    torch.manual_seed(seed)
    cost = torch.cdist(torch.rand(layers, images, targets, 4), torch.rand(layers, images, queries, 4), p=1) - 1
    return (cost.round() if kind == "ties" else cost), torch.rand(images, targets) < 0.8


@pytest.mark.parametrize(("targets", "queries", "copies"), [(4, 6, 1), (3, 6, 2), (3, 4, 2)])
def test_no_assignment_costs_less(targets, queries, copies):
    cost, present = problem(targets, queries, layers=2)
    for costs, chosen, kept in zip(
        cost.flatten(0, 1), assign(cost, present, copies).flatten(0, 1), present.repeat(2, copies), strict=True
    ):
        rows = costs.repeat(copies, 1)
        table = (rows[kept] if kept.sum() <= queries else rows[kept].T).tolist()
        orders = permutations(range(max(int(kept.sum()), queries)), len(table))
        least = min(sum(row[column] for row, column in zip(table, order, strict=True)) for order in orders)
        assert (chosen[~kept] == -1).all()
        assert rows[chosen >= 0, chosen[chosen >= 0]].sum().item() == pytest.approx(least, abs=1e-5)


def test_it_is_a_sound_custom_op_that_refuses_wrong_shapes():
    cost, present = problem(3, 5)
    torch.library.opcheck(torch.ops.mtdetr.assign, (cost, present, 2))
    with pytest.raises(ValueError, match=r"not \[1, 2, 3, 5\], torch.bool \[3, 2\]"):
        assign(cost, present.T)


@given(
    targets=st.integers(0, 24),
    queries=st.integers(0, 70),
    copies=st.integers(1, 3),
    kind=st.sampled_from(["boxes", "ties"]),
    backwards=st.booleans(),
)
def test_the_kernel_finds_scipys_optimum(host, targets, queries, copies, kind, backwards):
    cost, present = problem(targets, queries, targets + queries, kind)
    host.library.run_backwards(backwards)
    ours, best = by_kernel(host.launch, cost, present, copies), by_scipy(cost, present, copies)
    assert is_as_good(ours, best, cost, present, tolerance=1e-5)


def test_the_kernel_keeps_layers_and_images_apart(host, capfd):
    cost, present = problem(6, 9, layers=3, images=4)
    present[1] = False
    assert torch.equal(by_kernel(host.launch, cost, present, 1), by_scipy(cost, present, 1))
    assert "runtime error" not in capfd.readouterr().err


@pytest.mark.parametrize("share", [0.3, 1])
@pytest.mark.parametrize("wild", [math.nan, -math.nan, math.inf, -math.inf, 3e38])
def test_the_kernel_ends_with_a_valid_assignment_whatever_the_costs(host, wild, share):
    cost, present = problem(8, 12)
    ours = by_kernel(host.launch, cost.masked_fill(torch.rand_like(cost) < share, wild), present, 2)
    assert is_as_good(ours, by_scipy(cost, present, 2), cost, present, tolerance=math.inf)


def test_the_self_check_passes_and_leaves_the_random_state_alone(host):
    before = torch.get_rng_state()
    verify(host.launch, CPU)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "fault",
    [
        lambda queries: queries[0, 0, 1:3].copy_(queries[0, 0, 1:3].flip(0)),
        lambda queries: queries[0, 0, 1].copy_(queries[0, 0, 2]),
        lambda queries: queries[0, 0, 1].fill_(-1),
        lambda queries: queries[0, 0, 1].fill_(5000),
    ],
    ids=["dearer", "shared", "missing", "outside"],
)
def test_a_kernel_that_fails_its_self_check_is_never_handed_out(host, monkeypatch, fault):
    def faulty_launch(name, blocks, threads, arguments):
        host.launch(name, blocks, threads, arguments)
        fault(arguments[2])

    monkeypatch.setattr(cuda, "load", lambda source, device: faulty_launch)
    with pytest.raises(SelfCheckError, match="assignment kernel"):
        assignment._launch_on(CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["boxes", "ties"])
@pytest.mark.parametrize(
    ("targets", "queries", "copies"), [(300, 300, 1), (900, 900, 1), (200, 100, 4), (60, 22_223, 4)]
)
def test_a_gpu_finds_scipys_optimum_at_full_size(targets, queries, copies, kind):
    cost, present = problem(targets, queries, kind=kind, layers=3)
    ours = assign(cost.cuda(), present.cuda(), copies).cpu()
    assert is_as_good(ours, assign(cost, present, copies), cost, present, tolerance=1e-3)


@pytest.mark.gpu
def test_a_gpu_avoids_costs_that_are_not_finite():
    cost, present = problem(20, 40)
    cost[..., :5], cost[..., 5:10] = math.nan, -math.inf
    assert (assign(cost.cuda(), present.cuda())[0].cpu()[present] >= 10).all()
