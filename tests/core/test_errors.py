import importlib.util
import sys

import pytest

from pentagym.core.errors import InputError, require


@pytest.mark.parametrize(
    ("pip", "installer"),
    [(object(), "'/a b/python' -m pip install"), (None, "uv pip install --python '/a b/python'")],
)
def test_a_missing_extra_is_installed_into_the_python_that_lacks_it(pip, installer, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/a b/python")
    monkeypatch.setattr(importlib.util, "find_spec", {"pip": pip}.get)
    with pytest.raises(InputError) as raised:
        require("absent_module", "data")
    assert str(raised.value).endswith(f"Run: {installer} 'pentagym[data]'")
