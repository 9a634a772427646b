import site
import venv

import pytest
from hub.packages import Python


@pytest.fixture
def python(tmp_path):
    """An empty virtual environment that borrows this one's packages, and reaches no index."""
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    borrowed = f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n"
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(borrowed)
    python = Python(folder, tmp_path)
    python.use_index(tmp_path / "index")
    return python
