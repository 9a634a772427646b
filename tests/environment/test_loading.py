import subprocess
import sys

import pytest

import pentagym as pg

HEAD = "import pentagym as pg\nmake = lambda *x: pg.Environment([repr(x)], reward=lambda r: 1)\n"
FACTORY = """
def env(size: int, rate=0.5, hard: bool = False, tags: list[str] | None = None, note="a"):
    return make(size, rate, hard, tags, note)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(code, name="env.py"):
        (tmp_path / name).write_text(HEAD + code)
        return str(tmp_path / name)

    return write


@pytest.fixture
def install(tmp_path, monkeypatch, file):
    def install(package, entries, code="env = make('installed')"):
        info = tmp_path / f"{package}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[pentagym.envs]\n{entries}\n")
        file(code, f"{package}.py")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, package, raising=False)

    return install


def loaded(address, **arguments):
    return next(iter(pg.load_environment(address, **arguments).tasks)).prompt


def refusal(address, **arguments):
    with pytest.raises(pg.InputError) as error:
        pg.load_environment(address, **arguments)
    return str(error.value)


def test_a_file_gives_env_or_its_only_environment_or_the_one_named(file):
    assert loaded(file("other = make(1)\nenv = make(2)")) == "(2,)"
    assert loaded(file("only = make(3)")) == "(3,)"
    assert loaded(file("a = make(4)\nb = make(5)") + ":b") == "(5,)"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("a = make(1)\nb = make(2)", ":NAME with one of: a, b"),
        ("", "Add: env = pg.Environment"),
        ("env = 3", "gives a int, not an Environment"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_file_with_no_usable_environment(file, code, expected):
    assert expected in refusal(file(code))


def test_an_error_shows_only_the_users_frames(file):
    message = refusal(file("1 / 0"))
    assert 'env.py", line 3' in message
    assert "loading.py" not in message


def test_a_file_imports_its_neighbours_and_does_not_replace_a_module(file):
    file("VALUE = 7", "loading_neighbour.py")
    code = "import math, loading_neighbour\nenv = make(math.isqrt(loading_neighbour.VALUE))"
    assert loaded(file(code, "math.py")) == "(2,)"
    assert hasattr(sys.modules["math"], "isqrt")


def test_arguments_take_their_declared_types(file):
    given = {"size": "3", "rate": "2", "hard": "true", "tags": '["x"]', "note": "7"}
    assert loaded(file(FACTORY), **given) == "(3, 2.0, True, ['x'], '7')"


def test_bad_arguments(file):
    assert "size=many: Input should be a valid integer" in refusal(file(FACTORY), size="many")
    assert "size, rate, hard, tags, note" in refusal(file(FACTORY), size="1", colour="red")
    assert "missing a required argument" in refusal(file(FACTORY))
    assert "takes no arguments" in refusal(file("env = make()"), size="1")


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("missing.py", "There is no file missing.py"),
        ("order-numbr", "Did you mean order-number?"),
        ("zzzzzz", "pentagym list"),
        ("reasoning_gym:gcd", "Did you mean reasoning-gym?"),
        ("zzz:gcd", "The schemes are:"),
    ],
)
def test_unknown_addresses(address, expected):
    assert expected in refusal(address)


def test_a_mistyped_file_name_or_argument_gets_a_suggestion(file):
    path = file(FACTORY + "easy = make(1)", "sums.py")
    assert "Did you mean sums.py?" in refusal(path.replace("sums.py", "sum.py"))
    assert f"Did you mean {path}?" in refusal(path.removesuffix(".py"))
    assert "has no eazy. Did you mean easy?" in refusal(f"{path}:eazy")
    assert "has no envs. Did you mean env?" in refusal(f"{path}:envs")
    assert "no argument 'sise'. Did you mean size?" in refusal(path, sise="1")
    assert "write harbor:ADDRESS" in refusal("harbor")


def test_installed_names(install):
    code = "env = make('plain')\ndef sized(size: int): return make(size)"
    install("quiz", "riddle = quiz\nsized = quiz:sized\nbroken = not a module!", code)
    assert loaded("riddle") == loaded("quiz/riddle") == "('plain',)"
    assert loaded("sized", size="2") == "(2,)"
    assert "Did you mean riddle?" in refusal("ridle")
    assert "Cannot load broken" in refusal("broken")


def test_neither_side_of_a_name_clash_wins(install):
    install("quiz", "order-number = quiz:env")
    assert "Use pentagym/order-number or quiz/order-number." in refusal("order-number")
    assert loaded("quiz/order-number") == "('installed',)"
    assert "order number" in loaded("pentagym/order-number")


def test_loading_a_file_scans_no_entry_points_and_imports_no_bridge(file):
    code = f"""
import importlib.metadata, sys
importlib.metadata.entry_points = None
import pentagym as pg
pg.load_environment({file("env = make()")!r})
assert not [name for name in sys.modules if name.startswith(("pentagym.bridges", "pentagym.hub"))]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
