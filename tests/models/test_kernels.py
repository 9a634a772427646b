import pytest
import torch

from pentagym.models.local import kernels


@pytest.mark.parametrize("way", ["blas", "convolution", "onednn"])
@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 64, 65])
def test_every_way_gives_the_plain_product(monkeypatch, way, count):
    monkeypatch.setattr(kernels, "_CONVOLVES", way == "convolution")
    monkeypatch.setattr(
        kernels, "_ONEDNN", way == "onednn" and torch.backends.mkldnn.is_available()
    )
    draw = torch.Generator().manual_seed(count)
    weight, onto = torch.randn(4001, 385, generator=draw), torch.randn(4001, count, generator=draw)
    rows = torch.randn(count, 385, generator=draw)
    expected = (weight.double() @ rows.double().T).float()
    for columns in (rows.T, rows.T.contiguous()):
        torch.testing.assert_close(kernels.product(weight, columns), expected, atol=1e-3, rtol=0)
        added = onto.clone()
        kernels.product(weight, columns, added)
        torch.testing.assert_close(added, onto + expected, atol=1e-3, rtol=0)
