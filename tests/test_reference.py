"""The oracle itself, against PyTorch and against sums done by hand."""

import numpy as np
import pytest
import torch

from pykvweb import reference
from tests.support import assert_close, normal


@pytest.mark.parametrize("causal", [True, False])
def test_attention_matches_pytorch(causal):
    q, k, v, bias = normal(0, 2, 9, 6, 16), normal(1, 2, 9, 2, 16), normal(2, 2, 9, 2, 8), normal(3, 2, 6, 9, 9)
    mask = torch.tensor(bias).double() + (torch.full((9, 9), -np.inf).triu(1) if causal else 0)
    tensors = (torch.tensor(x).double().transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, mask, enable_gqa=True).transpose(1, 2)
    assert_close(reference.attention(q, k, v, causal=causal, bias=bias)[0], expected, 1e-12)


def test_softcap_window_and_sink_by_hand():
    k = v = np.array([9.0, 1.0, 3.0]).reshape(1, 3, 1, 1)
    out, lse = reference.attention(np.ones((1, 1, 1, 1)), k, v, window=2, softcap=2.0, sinks=[0.5])
    a, b, sink = np.exp([2 * np.tanh(0.5), 2 * np.tanh(1.5), 0.5])
    assert out.item() == pytest.approx((a + 3 * b) / (a + b + sink))
    assert lse.item() == pytest.approx(np.log(a + b + sink))


def test_rope_pairs_by_hand():
    x = np.array([1.0, 0, 0, 2, 7]).reshape(1, 1, 5)
    halves = [np.cos(3), -2 * np.sin(0.3), np.sin(3), 2 * np.cos(0.3), 7]
    neighbours = [np.cos(3), np.sin(3), -2 * np.sin(0.3), 2 * np.cos(0.3), 7]
    np.testing.assert_allclose(reference.rope(x, [3], 100.0, False, 4).ravel(), halves)
    np.testing.assert_allclose(reference.rope(x, [3], 100.0, True, 4).ravel(), neighbours)
