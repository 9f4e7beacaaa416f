"""The measures by which a result is judged, in float64."""

import torch


def bits(tensor):
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)


def same_bits(left, right):
    same_kind = left.dtype == right.dtype and left.shape == right.shape
    return same_kind and (not left.numel() or torch.equal(bits(left), bits(right)))


def assert_same_tensors(left, right):
    assert left.keys() == right.keys()
    assert [key for key in left if not same_bits(left[key], right[key])] == []


def kept_and_noise(out, base, update):
    moved, update = out.cpu().double() - base.cpu().double(), update.cpu().double()
    kept = (moved * update).sum() / update.square().sum()
    return kept.item(), ((moved - update).norm() / update.norm()).item()


def assert_accurate(out, exact):
    """No more than 1.05 times the error of correct rounding, or 1e-5 of the norm."""
    exact = exact.cpu().double()
    best = (exact.to(out.dtype).double() - exact).norm()
    assert (out.cpu().double() - exact).norm() <= max(1.05 * best, 1e-5 * exact.norm())
