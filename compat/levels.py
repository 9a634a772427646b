"""A pytest plugin: runs one peer's tests, and writes the levels that passing tests have earned."""

import difflib
import re
from contextlib import suppress
from importlib import metadata

import pytest
import tomlkit

from compat import tables
from pentagym.core.version import __version__
from pentagym.system import peers


def pytest_addoption(parser):
    parser.addoption("--peer", default="", help="Only the tests of this peer in compat.toml.")
    parser.addoption("--record-levels", action="store_true", help="As `make compat` does.")


def pytest_configure(config):
    table = tables.read(config.rootpath)
    if name := config.getoption("peer"):
        config.pluginmanager.register(Selection(table, name))
    if config.getoption("record_levels"):
        # With these, this process would not learn of the tests that it leaves out.
        unseen = ("lf", "numprocesses")
        if any("::" in arg for arg in config.args) or any(config.getoption(o, 0) for o in unseen):
            raise pytest.UsageError("Levels come from whole files: no ::, --last-failed or -n.")
        try:
            tables.pages(config.rootpath)  # now, rather than after an hour of tests
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        config.pluginmanager.register(Recorder(table, config.rootpath))


def matches(pattern, test):
    """`test` is FILE::NAME. Brackets are plain text, as they are in a test's name."""
    wanted = ".*".join(map(re.escape, pattern.split("*")))
    return bool(re.fullmatch(f"{wanted}(::.*)?", test, re.DOTALL))


def selects(patterns, test):
    left_out = any(matches(p[1:], test) for p in patterns if p.startswith("!"))
    return not left_out and any(matches(p, test) for p in wanted_by(patterns))


def wanted_by(patterns):
    return [pattern for pattern in patterns if not pattern.startswith("!")]


def files_of(patterns):
    return {pattern.partition("::")[0] for pattern in wanted_by(patterns)}


def tests_of(table, name):
    """A list of patterns for each of a peer's rows, and one for its other tests."""
    return [*(row.tests for row in table.rows.values() if row.peer == name), table.peers[name].also]


def _short(nodeid):
    return nodeid.removeprefix("compat/")


class Selection:
    def __init__(self, table, name):
        if name not in table.peers:
            close = difflib.get_close_matches(name.lower(), table.peers, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            names = ", ".join(table.peers)
            raise pytest.UsageError(f"There is no peer named {name!r}.{hint} The names: {names}.")
        self.lists = tests_of(table, name)
        self.files = set().union(*map(files_of, self.lists))
        if not self.files:
            reason = next(row.note for row in table.rows.values() if row.peer == name)
            raise pytest.UsageError(f"{name} has no test to run. {reason}")

    def pytest_ignore_collect(self, collection_path):
        """Most of the files import torch."""
        other = collection_path.match("test_*.py") and collection_path.name not in self.files
        return other or None

    def pytest_collection_modifyitems(self, config, items):
        kept = [i for i in items if any(selects(each, _short(i.nodeid)) for each in self.lists)]
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept


class Recorder:
    def __init__(self, table, root):
        self.table, self.root = table, root
        self.outcomes = {}  # of every test that was collected, even if it was then deselected
        self.finished, self.broken_files = set(), set()
        self.written = {}

    def pytest_itemcollected(self, item):
        self.outcomes[_short(item.nodeid)] = set()

    def pytest_collectreport(self, report):
        if report.failed:
            self.broken_files.add(_short(report.nodeid).partition("::")[0])

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            expected_to_fail = hasattr(report, "wasxfail")
            self.outcomes[_short(report.nodeid)].add(
                "xfail" if expected_to_fail else report.outcome
            )

    def pytest_runtest_logfinish(self, nodeid):
        """Row by row, so that a run that is killed keeps what it has shown."""
        self.finished.add(_short(nodeid))
        with suppress(OSError, ValueError):  # the tests go on, and the last try raises it
            self.record()

    def pytest_sessionfinish(self, session):
        if not session.config.option.collectonly:
            self.record()

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section("levels")
        for name, row in self.table.rows.items():
            if name in self.written:
                said = peers.LEVELS[row.earns] if self.written[name] else "none, as a test failed"
            elif any(selects(row.tests, test) for test in self.finished):
                said = f"unchanged, as {self.other_version(row) or 'not all of its tests ran'}"
            else:
                continue
            terminalreporter.line(f"{name}: {said}")

    def verdict(self, row):
        """True earns the level, False removes it, and None leaves it alone."""
        if self.other_version(row):
            return None
        tests = {test: seen for test, seen in self.outcomes.items() if selects(row.tests, test)}
        if files_of(row.tests) & self.broken_files or any("failed" in s for s in tests.values()):
            return False
        whole = all(any(matches(p, test) for test in tests) for p in wanted_by(row.tests))
        passed = all(test in self.finished and seen == {"passed"} for test, seen in tests.items())
        return True if tests and whole and passed else None

    def other_version(self, row):
        """Every other peer is installed from the table."""
        peer = self.table.peers[row.peer]
        with suppress(metadata.PackageNotFoundError):  # then its tests skip or fail
            if peer.extra and (found := metadata.version(peer.package)) != peer.version:
                return f"{peer.package} is {found} here, not {peer.version}"
        return None

    def record(self):
        verdicts = {name: self.verdict(row) for name, row in self.table.rows.items()}
        news = {k: v for k, v in verdicts.items() if v is not None and v != self.written.get(k)}
        if news:
            save(self.root, {name: self.entry(name) if ok else None for name, ok in news.items()})
            self.written |= news

    def entry(self, name):
        """From the table as it was when the run began, which is what the tests used."""
        row = self.table.rows[name]
        version = self.table.peers[row.peer].version
        digest = self.table.digest(name)
        return {"level": row.earns, "version": version, "pentagym": __version__, "of": digest}


def save(root, entries):
    """Set these rows' entries, or remove those that are None. Another run may be doing the same."""
    with tables.lock(root):
        document = tomlkit.parse((root / tables.DATA).read_text(encoding="utf-8"))
        merged = document["passed"].unwrap() | entries
        for name in list(document["passed"]):
            del document["passed"][name]
        for name in document["rows"]:  # in one order, whichever run came first
            if merged.get(name):
                (entry := tomlkit.inline_table()).update(merged[name])
                document["passed"][name] = entry
        tables.replace(root / tables.DATA, tomlkit.dumps(document))
        tables.write(root)
