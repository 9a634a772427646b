"""The plugin that writes the levels, on a small project of its own."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pentagym.bridges.compatibility import claims
from pentagym.system import peers

sys.path.append(str(Path(__file__).parents[2]))

from compat import levels, tables

pytest_plugins = ["pytester"]

DATA = """\
upstream = []
[environments]
[peers]
alpha = {system = "Alpha", version = "1"} # a comment
beta = {system = "Beta", version = "2"}
gpu = {system = "GPU", version = "3"}
[rows.a]
peer = "alpha"
tests = ["test_a.py"]
ROW
[rows.b]
peer = "beta"
tests = ["test_b.py", "test_c.py::*[x]"]
ROW
[rows.gpu]
peer = "gpu"
ROW
# Levels
[passed]
""".replace("ROW", 'stages = ["tasks"]\ndirection = "in"\nearns = "interface"\nnote = "Why."')
TESTS = """\
import pytest

@pytest.fixture
def untidy():
    yield
    raise OSError

@pytest.mark.parametrize("n", "xy")
def test_one(n): pass

def test_two(request): BODY
"""


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {tables.DATA: DATA, "pytest.ini": ""}
    for page, makers in tables.PAGES.items():
        files[page] = "".join(
            f"<!-- from compat.toml: {m.__name__} --><!-- end -->" for m in makers
        )

    def run(*words, a="pass", record=True):
        bodies = {"a": a, "b": "pass", "c": "pass"}
        for name, body in bodies.items():
            write(f"compat/test_{name}.py", TESTS.replace("BODY", body))
        flags = ["--continue-on-collection-errors", "--assert=plain", *["--record-levels"] * record]
        run.result = pytester.runpytest_inprocess(*flags, *words, plugins=[levels])
        rows = zip("abg", claims(tables.read(run.root)), strict=True)
        return "".join(name for name, row in rows if row.level != peers.NOT_RUN)

    def write(name, text):
        (pytester.path / name).parent.mkdir(parents=True, exist_ok=True)
        (pytester.path / name).write_text(text)

    for name, text in files.items():
        write(name, text)
    run.root = pytester.path
    return run


def test_a_pass_writes_the_level_and_the_tables_and_keeps_comments(project):
    assert project(record=False) == ""
    assert project() == "ab"
    assert (project.root / tables.DATA).read_text().startswith(DATA)
    assert "| Alpha | 1 | interface |" in (project.root / "README.md").read_text()
    assert "| GPU | 3 | not run |" in (project.root / "README.md").read_text()
    assert "ran against its real interface" in (project.root / "docs/compat.md").read_text()


@pytest.mark.parametrize(
    ("words", "a", "earned"),
    [
        ([], "pytest.skip()", "b"),
        ([], "pytest.xfail()", "b"),
        ([], "pass\npytest.importorskip('absent_package')", "b"),
        ([], "pytest.exit('stopped')", ""),
        (["-k", "not two"], "pass", ""),
        (["--deselect=compat/test_a.py::test_one[y]"], "pass", "b"),
        (["--ignore=compat/test_c.py"], "pass", "a"),
        (["compat/test_a.py::test_two"], "pass", ""),
        (["--lf"], "pass", ""),
        (["--setup-only"], "pass", ""),
    ],
)
def test_a_test_that_did_not_run_writes_no_level(project, words, a, earned):
    assert project(*words, a=a) == earned


@pytest.mark.parametrize("a", ["assert 0", "request.getfixturevalue('untidy')", "not python!"])
def test_a_failure_removes_a_level_and_a_skip_does_not(project, a):
    assert project() == project(a="pytest.skip()") == "ab"
    assert project(a=a) == "b"
    assert "| Alpha | 1 | not run |" in (project.root / "README.md").read_text()


def test_one_peer_runs_its_own_tests_and_leaves_other_rows_alone(project):
    assert project("--peer=alpha") == "a"
    assert project("--peer=beta", a="assert 0") == "ab"
    project.result.assert_outcomes(passed=4, deselected=2)


@pytest.mark.parametrize(("name", "said"), [("Alhpa", "Did you mean alpha?"), ("gpu", "Why.")])
def test_a_peer_that_cannot_be_run_is_refused(project, name, said):
    assert project(f"--peer={name}") == ""
    assert project.result.ret and said in project.result.stderr.str()


def test_a_peer_of_our_own_environment_must_be_at_its_pin(project):
    ours = DATA.replace('version = "1"', 'version = "1", package = "pytest", extra = "dev"')
    (project.root / tables.DATA).write_text(ours)
    assert project() == "b"
    assert f"pytest is {pytest.__version__} here, not 1" in project.result.stdout.str()


def test_runs_at_once_keep_each_others_levels(project):
    def record(name):
        for n in range(10):
            levels.save(project.root, {name: {"of": str(n)}})
            assert tables.read(project.root).passed[name] == {"of": str(n)}

    with ThreadPoolExecutor() as pool:
        list(pool.map(record, "ab"))
    assert tables.read(project.root).passed == {"a": {"of": "9"}, "b": {"of": "9"}}
