import pytest
import torch

from pentagym.models.local import matmul


@pytest.mark.parametrize("way", ["blas", "convolution", "onednn"])
@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 64, 65])
def test_every_way_gives_the_plain_product(monkeypatch, way, count):
    monkeypatch.setattr(matmul, "_CONVOLVES", way == "convolution")
    monkeypatch.setattr(matmul, "_ONEDNN", way == "onednn" and torch.backends.mkldnn.is_available())
    draw = torch.Generator().manual_seed(count)
    weight, onto = torch.randn(4001, 385, generator=draw), torch.randn(4001, count, generator=draw)
    rows = torch.randn(count, 385, generator=draw)
    expected = (weight.double() @ rows.double().T).float()
    for columns in (rows.T, rows.T.contiguous()):
        torch.testing.assert_close(matmul.product(weight, columns), expected, atol=1e-3, rtol=0)
        added = onto.clone()
        matmul.product(weight, columns, added)
        torch.testing.assert_close(added, onto + expected, atol=1e-3, rtol=0)
