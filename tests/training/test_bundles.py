from copy import deepcopy

import pytest
import torch
from timm.optim import Muon as TimmMuon

from mtdetr.training.muon import Muon
from mtdetr.training.soap import Soap

HIDDEN, PLAIN = [(8, 8), (8, 2, 2, 2), (8, 12), (12, 8), (4, 600)], [(7,), (5, 6)]


def groups():
    torch.manual_seed(0)
    return [
        {"params": [torch.randn(shape, requires_grad=True) for shape in shapes], "lr": rate, "use_fallback": plain}
        for shapes, rate, plain in ((HIDDEN, 0.02, False), (PLAIN, 0.01, True), (PLAIN, 0.003, True))
    ]


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def take(optimizer, seeds, skipped=False):
    for seed in seeds:
        torch.manual_seed(seed)
        for weight in weights_of(optimizer):
            weight.grad = torch.randn_like(weight)
        optimizer.found_inf = torch.tensor(float(skipped))
        optimizer.step()
    return optimizer


def continued(make, optimizer):
    """A new optimiser from the state of `optimizer`."""
    other = make(groups(), 0.1)
    with torch.no_grad():
        torch._foreach_copy_(weights_of(other), weights_of(optimizer))
    other.load_state_dict(deepcopy(optimizer.state_dict()))
    return other


def test_muon_is_timms_and_goes_on_from_its_state():
    theirs = take(TimmMuon(groups(), weight_decay=0.1, momentum=0.9, nesterov=True), range(3))
    resumed, ours = take(continued(Muon, theirs), range(3, 6)), take(Muon(groups(), 0.1), range(6))
    expected = weights_of(take(theirs, range(3, 6)))
    for optimizer in (ours, resumed):
        torch.testing.assert_close(weights_of(optimizer)[:4], expected[:4], atol=2e-3, rtol=0)  # bf16
        torch.testing.assert_close(weights_of(optimizer)[4:], expected[4:])


@pytest.mark.parametrize("make", [Muon, Soap])
def test_skipped_steps_and_saving_leave_no_trace(make):
    broken = take(make(groups(), 0.1), [90, 91], skipped=True)
    for seeds in (range(4), range(4, 10), range(10, 11), range(11, 23)):
        take(take(broken, seeds), [92, 93], skipped=True)
        if seeds.stop == 11:
            broken = continued(make, broken)
    torch.testing.assert_close(weights_of(broken), weights_of(take(make(groups(), 0.1), range(23))), atol=0, rtol=0)


def test_soap_moves_a_matrix_in_a_bundle_as_it_would_alone():
    together = take(Soap(groups(), 0.1), range(23))
    alone = Soap(groups(), 0.1)
    alone.bundles = [type(bundle)([weight], bundle.matrices) for bundle in alone.bundles for weight in bundle.weights]
    torch.testing.assert_close(weights_of(take(alone, range(23)))[:2], weights_of(together)[:2], atol=1e-4, rtol=0)
