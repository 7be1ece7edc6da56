"""The gradients that are written out by hand, and the calibration's fit, against known answers."""

import pytest
import torch
import torch.nn.functional as F

from training import calibrate
from training.attention import attention
from training.frozen import FrozenMatrix


def gradients(out, inputs, weights):
    return [out, *torch.autograd.grad((out * weights).sum(), inputs)]


def error(found, expected):
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True))


DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("device", DEVICES)
def test_attention_is_pytorchs_over_the_joined_parts(device):
    torch.manual_seed(0)
    lengths, q, own = [3, 5], torch.randn(8, 4, 16) / 2, torch.randn(2, 2, 8, 16)
    shared, first, second = (torch.randn(2, 2, 2, size, 16).half().to(device) for size in (2, 4, 7))
    earlier, weights, rows = [[shared, first], [second, shared]], torch.randn(8, 4, 16).to(device), []
    inputs = q, own = [q.to(device).requires_grad_(), own.to(device).requires_grad_()]
    for queries, fresh, parts in zip(q.split(lengths), own.split(lengths, 2), earlier, strict=True):
        keys, values = torch.cat([*(part[1].float() for part in parts), fresh], 2).repeat_interleave(2, 1)
        mask = torch.ones(len(queries), keys.shape[1]).tril(keys.shape[1] - len(queries)).bool().to(device)
        rows.append(F.scaled_dot_product_attention(queries.transpose(0, 1), keys, values, mask, scale=1))
    expected = gradients(torch.cat(rows, 1).transpose(0, 1), inputs, weights)
    found = gradients(attention(lengths, earlier, device)(1, q, own), inputs, weights)
    assert error(found, expected) < (1e-4 if device == "cpu" else 0.03)


@pytest.mark.parametrize("device", DEVICES)
def test_a_frozen_matrix_with_its_lora_is_their_sum_even_when_rounded(device):
    torch.manual_seed(0)
    weight, weights = torch.randn(96, 64).to(device), torch.randn(10, 96).to(device)
    weights[3] = 0
    inputs = [
        torch.randn(shape).to(device).requires_grad_()
        for shape in [(10, 64), (4, 64), (4, 64), (32, 4), (64, 4)]
    ]
    x, a, b = inputs[0], inputs[1:3], inputs[3:]
    expected = gradients(x @ (weight + torch.cat([b[0] @ a[0], b[1] @ a[1]])).T, inputs, weights)
    for may_round, bound in [(False, 1e-5), (True, 0.03)][device != "cpu" :]:
        found = gradients(FrozenMatrix(weight, may_round).linear(x, a, b), inputs, weights)
        assert error(found, expected) < bound


def test_the_calibration_recovers_the_weights_that_made_the_labels():
    torch.manual_seed(0)
    truth, features = (
        torch.tensor([0.6, 8.0, 3.0, -1.0]),
        torch.randn(8000, 4, 4) * torch.tensor([3, 0.2, 0.3, 1]),
    )
    unlabelled = calibrate.Evidence(features, torch.rand(8000, 4) < 0.8, torch.zeros(0))
    right = F.one_hot(torch.multinomial(unlabelled.logits(truth).softmax(1), 1)[:, 0], 5).bool()
    fitted = calibrate.fit([calibrate.Evidence(features, unlabelled.offered, right)])
    assert torch.allclose(fitted, truth, rtol=0.1)
