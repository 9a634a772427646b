"""This machine's programs stand in for a base image: with `images=host`, or where there is none.

The rest of a Dockerfile is carried out if that takes no build, and is otherwise refused.
"""

import posixpath
import re
import shlex
from pathlib import Path

from pentagym.bridges.harbor.folders import check_inside, read_text
from pentagym.bridges.harbor.image import Image
from pentagym.bridges.harbor.options import Unsupported
from pentagym.bridges.harbor.plans import Place

_WITHOUT_EFFECT = ("LABEL", "EXPOSE", "CMD", "MAINTAINER")
_NOT_PLAIN = re.compile(r"[$*?\[\0]|<<|(^|\s)--")


def image_of(place: Place, task: Path) -> Image:
    # Also beside a docker_image, as it then tells what that image holds.
    if not (dockerfile := place.folder / "Dockerfile").is_file():
        if place.has_tests:
            raise Unsupported(f"its tests are in the image {place.image}, so not with images=host")
        return Image(None, "/app")
    if (place.folder / ".dockerignore").exists():
        raise Unsupported("its .dockerignore needs Podman, buildah or Docker, not images=host")
    image = Image(None)
    lines = (
        line for line in read_text(dockerfile).split("\n") if line.strip()[:1] not in ("", "#")
    )
    for at, line in enumerate(re.sub(r"\\[ \t]*\n", "", "\n".join(lines)).split("\n")):
        verb, rest = [*line.split(None, 1), "", ""][:2]
        stands_in = at == 0 and verb.upper() == "FROM"
        if not stands_in and not _apply(image, verb.upper(), rest, place.folder, task):
            raise Unsupported(
                f"its Dockerfile's `{line.strip():.60}` needs Podman, buildah or Docker. "
                "images=host carries out only plain WORKDIR, ENV and COPY"
            )
    return image


def _apply(image: Image, verb: str, rest: str, context: Path, task: Path) -> bool:
    """False if it cannot be done."""
    if verb in _WITHOUT_EFFECT:
        return True
    try:
        words = [] if _NOT_PLAIN.search(rest) else shlex.split(rest)
    except ValueError:
        return False
    if verb == "WORKDIR" and len(words) == 1:
        image.workdir = posixpath.normpath(posixpath.join(image.workdir, words[0]))
    elif verb == "ENV" and words and all(word.find("=") > 0 for word in words):
        image.variables |= dict(word.split("=", 1) for word in words)
    elif verb == "COPY" and len(words) > 1:
        target = posixpath.normpath(posixpath.join(image.workdir, words[-1]))
        into = words[-1].endswith("/") or target == image.workdir
        for word in words[:-1]:
            source = context / posixpath.normpath(f"/{word}").lstrip("/")
            check_inside(source, task)
            if not source.exists():
                return False
            path = posixpath.join(target, source.name) if into and source.is_file() else target
            image.copies.append((source, path))
    else:
        return False
    return True
