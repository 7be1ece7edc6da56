"""The gradients that are written out by hand, and the calibration's fit, against known answers."""

import torch
import torch.nn.functional as F

from training import calibrate
from training.attention import attend
from training.frozen import FrozenMatrix


def gradients(out, inputs, weights):
    return [out, *torch.autograd.grad((out * weights).sum(), inputs)]


def error(found, expected):
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True))


def test_attention_is_pytorchs_over_the_joined_parts():
    torch.manual_seed(0)
    lengths, q, own = [3, 5], torch.randn(8, 4, 16), torch.randn(2, 2, 8, 16)
    earlier = [[torch.randn(2, 2, size, 16).half() for size in sizes] for sizes in [(2, 4), (7,)]]
    inputs, weights, rows = [q.requires_grad_(), own.requires_grad_()], torch.randn(8, 4, 16), []
    for queries, fresh, parts in zip(q.split(lengths), own.split(lengths, 2), earlier, strict=True):
        keys, values = torch.cat([*(part.float() for part in parts), fresh], 2).repeat_interleave(2, 1)
        mask = torch.ones(len(queries), keys.shape[1]).tril(keys.shape[1] - len(queries)).bool()
        rows.append(F.scaled_dot_product_attention(queries.transpose(0, 1), keys, values, mask, scale=1))
    expected = gradients(torch.cat(rows, 1).transpose(0, 1), inputs, weights)
    assert error(gradients(attend(q, own, lengths, earlier), inputs, weights), expected) < 1e-4


def test_a_frozen_matrix_with_its_lora_is_their_sum_even_in_8_bits():
    torch.manual_seed(0)
    weight, weights = torch.randn(96, 64), torch.randn(10, 96)
    weights[3] = 0
    inputs = [torch.randn(shape).requires_grad_() for shape in [(10, 64), (4, 64), (4, 64), (32, 4), (64, 4)]]
    x, a, b = inputs[0], inputs[1:3], inputs[3:]
    expected = gradients(x @ (weight + torch.cat([b[0] @ a[0], b[1] @ a[1]])).T, inputs, weights)
    for may_round, bound in [(False, 1e-5), (True, 0.03)]:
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
