"""The environments in the `envs/` folder of an OpenEnv checkout.

One loads if its server starts, and its tasks can be read, which resets it. Torch, and packages from
outside the index, are not fetched, and such an environment is not tried.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import pentagym as pg
from pentagym.bridges.openenv.launcher import Package
from pentagym.bridges.openenv.observations import Unreadable
from pentagym.bridges.server_process import FAILED_DOWNLOAD
from pentagym.core.errors import PentagymError
from pentagym.sandbox.outside_servers import RunsCode

from . import Entry

_NOT_FETCHED = re.compile(r"://|^(torch|stable-baselines3)\b")
_KEY = re.compile(r"\w+_API_KEY")
_DATA = re.compile("nltk|file not found", re.IGNORECASE)


def census(folder: Path) -> Iterator[Entry]:
    envs = folder / "envs" if (folder / "envs").is_dir() else folder
    for server in sorted(envs.glob("*/server/")):
        yield entry_of(Package(server.parent))


def entry_of(package: Package) -> Entry:
    name = package.folder.name
    try:
        package.check_safe()
        if any(map(_NOT_FETCHED.search, package.requirements())):
            return Entry(name, "skipped", "needs torch, or a package from outside the index")
        pg.load_environment(f"openenv:{package.folder}", seeds=10).tasks.scan()
    except RunsCode:
        return Entry(name, "refused", "may run the model's code, so it needs its container")
    except Unreadable:
        return Entry(name, "refused", "shows a large array that is no screen")
    except PentagymError as error:
        if _KEY.search(str(error)):
            return Entry(name, "lacks", "a key")
        if FAILED_DOWNLOAD.search(str(error)) or _DATA.search(str(error)):
            return Entry(name, "lacks", "a download")
        return Entry(name, "refused", re.sub(r"http://127\S+", name, str(error)))
    return Entry(name, "loads")
