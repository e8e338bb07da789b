import pytest
import torch

from mtdetr.training.soap import MEMORY, MOMENTUM, Soap


def descend(make, loss, shape, steps):
    weight = torch.zeros(shape, requires_grad=True)
    optimizer = make(weight)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(weight).backward()
        optimizer.step()
    return weight.detach()


def soap(rotate):
    return lambda weight: Soap([{"params": [weight], "lr": 0.03, "use_fallback": not rotate}], weight_decay=0.1)


def adam(weight):
    return torch.optim.AdamW([weight], 0.03, (MOMENTUM, MEMORY), 1e-10, weight_decay=0.1)


def test_without_rotation_it_is_adamw_one_step_late():
    def loss(weight):
        return (weight - torch.arange(1.0, 7).view(2, 3)).pow(2).sum()

    torch.testing.assert_close(descend(soap(False), loss, (2, 3), 21), descend(adam, loss, (2, 3), 20))


@pytest.mark.parametrize("shape", [(12, 20), (12, 5, 2, 2)])
def test_it_solves_a_skewed_problem_that_adamw_is_still_far_from(shape):
    torch.manual_seed(0)
    left, right = (torch.logspace(0, -2, n)[:, None] * torch.linalg.qr(torch.randn(n, n)).Q for n in (12, 20))
    goal = 0.3 * torch.randn(12, 20)

    def loss(weight):
        return (left @ (weight.flatten(1) - goal) @ right.T).pow(2).sum()

    ours, theirs = (descend(make, loss, shape, 150).flatten(1).dist(goal) for make in (soap(True), adam))
    assert ours < 0.6 * theirs


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_first_gradient_of_low_rank_gives_orthonormal_bases(device):
    torch.manual_seed(0)
    weights = [torch.zeros(128, 384, device=device, requires_grad=True) for _ in range(3)]
    for weight, rank in zip(weights, (0, 1, 5), strict=True):
        weight.grad = (torch.randn(128, rank) @ torch.randn(rank, 384).relu()).to(device)
    optimizer = Soap([{"params": weights, "use_fallback": False}], weight_decay=0)
    optimizer.step()
    for side, length in enumerate((128, 384)):
        basis = optimizer.bundles[0].state[f"basis{side}"].cpu()
        torch.testing.assert_close(basis.mT @ basis, torch.eye(length).expand_as(basis), atol=1e-4, rtol=0)
