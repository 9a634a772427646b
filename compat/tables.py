"""The tables in the docs and the README. `python -m compat.tables` writes them from compat.toml."""

import re
from pathlib import Path

from filelock import FileLock

from pentagym.bridges.compatibility import claims
from pentagym.system import peers

ROOT = Path(__file__).resolve().parent.parent
DATA = "src/pentagym/bridges/compat.toml"
# The weakest first.
SHORT = {
    peers.NOT_RUN: "not run",
    peers.LEVELS["interface"]: "interface",
    peers.LEVELS["end to end"]: "**ran**",
}


def grid(table):
    """Where rows share a cell, it shows the weakest of them."""
    systems = {}
    for row in claims(table):
        systems.setdefault((row.system, row.peer_version), []).append(row)
    yield ["System", "Version", *map(str.capitalize, peers.STAGES)]
    for system, rows in systems.items():
        levels = ({row.level for row in rows if stage in row.stages} for stage in peers.STAGES)
        yield [*system, *(next((SHORT[x] for x in SHORT if x in found), "") for found in levels)]


def rows(table):
    yield ["System", "Version", "Supplies", "Direction", "Level", "Pentagym", "Test", "Notes"]
    for row in claims(table):
        tests = ", ".join(f"[{Path(file).name}](../{file})" for file in row.files)
        what = [row.system, row.peer_version, ", ".join(row.stages), row.direction]
        yield [*what, row.level, row.pentagym_version or "", tests, row.reason or row.note]


def versions(table):
    yield ["`PEER`", "System", "Version", "Other releases"]
    for name, peer in table.peers.items():
        others = f"Refused outside `{peer.supported}`" if peer.supported else ""
        others = "Not used: Pentagym installs this one" if peer.own_copy else others
        yield [f"`{name}`", peer.system, peer.version, others]


def upstream(table):
    yield ["NeMo Gym", "Goes with", "Model recipe"]
    for each in table.upstream:
        yield [each.gym or "Not stated", each.pairs_with, each.recipe or ""]


PAGES = {"README.md": [grid], "docs/compat.md": [rows, upstream, versions]}


def read(root):
    return peers.parse((root / DATA).read_text(encoding="utf-8"))


def pages(root):
    """What each page should hold."""
    table, wanted = read(root), {}
    for page, makers in PAGES.items():
        text = (root / page).read_text(encoding="utf-8")
        for make in makers:
            start, end = f"<!-- from compat.toml: {make.__name__} -->", "<!-- end -->"
            if not (found := re.search(f"{start}(.*?){end}", text, re.DOTALL)):
                raise ValueError(f"{page} has lost its markers: {start} and {end}")
            text = f"{text[: found.start(1)]}\n{_markdown(*make(table))}\n{text[found.end(1) :]}"
        wanted[root / page] = text
    return wanted


def write(root):
    """The caller holds `lock`."""
    for path, text in pages(root).items():
        replace(path, text)


def lock(root):
    (root / ".cache").mkdir(exist_ok=True)
    return FileLock(root / ".cache" / "compat.lock")


def replace(path, text):
    """In one step, since another run may be reading it."""
    if path.read_text(encoding="utf-8") != text:
        (new := path.with_name(f".{path.name}.new")).write_text(text, encoding="utf-8")
        new.chmod(path.stat().st_mode)
        new.replace(path)


def _markdown(head, *body):
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *body)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


if __name__ == "__main__":
    with lock(ROOT):
        write(ROOT)
