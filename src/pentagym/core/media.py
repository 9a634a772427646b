"""What a message holds beside its text: images, PDFs and audio. Bad input raises ValueError.

Nothing here fetches a URL, and only the constructors open a path. So give text from a log, a model
or a request to `from_url`.
"""

import base64
import hashlib
import io
import operator
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast
from urllib.parse import unquote_to_bytes

from pentagym.core.description import Description

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES = 32 << 20
MAX_PIXELS = 64_000_000

WEB_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""The images that providers and browsers take."""
SUFFIXES = {
    **{"image/png": "png", "image/jpeg": "jpg", "image/gif": "gif", "image/webp": "webp"},
    **{"image/bmp": "bmp", "image/tiff": "tif", "application/pdf": "pdf"},
    **{"audio/wav": "wav", "audio/mpeg": "mp3", "audio/flac": "flac", "audio/ogg": "ogg"},
}
"""Every media type that we hold."""

# Pillow tries no other decoder. Some are rarely audited, and EPS's runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_AUDIO = {
    "audio/wav": re.compile(rb"RIFF....WAVE", re.DOTALL),
    "audio/mpeg": re.compile(rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"),
    "audio/flac": re.compile(rb"fLaC"),
    "audio/ogg": re.compile(rb"OggS"),
}
_SCALARS = frozenset((str, int, float, bool, type(None)))
_DEEPEST = 8
_URL = re.compile(r"data:|https?://", re.IGNORECASE)


class Media:
    """Immutable. Two are equal if their bytes are, or their URLs."""

    kind: ClassVar[str]
    noun: ClassVar[str]

    sha256: str
    """Of the bytes, in hexadecimal. For a remote one, of its URL."""
    media_type: str = ""
    """From the bytes, whatever their label said. A remote one has none."""
    size: int = 0
    """In bytes."""
    url: str | None = None
    """Set for a remote one, which has no bytes."""
    name: str | None = None
    """A PDF's file name, which providers show to the model."""
    detail: str | None = None
    """OpenAI's setting for an image's resolution."""
    _data: bytes | Callable[[], bytes] | None = None

    def __init__(
        self,
        source: "bytes | str | os.PathLike[str] | PIL.Image.Image",
        *,
        name: str | None = None,
        detail: str | None = None,
    ) -> None:
        """`source` is the bytes, a data URL, a path, a Pillow image or an http(s) URL."""
        self.name, self.detail = name, detail
        if isinstance(source, str) and _URL.match(source) and source[0] not in "dD":
            self.url, self.sha256 = source, _sha256(source.encode(errors="surrogatepass"))
            return
        data = self._bytes_of(source)
        self._check_size(len(data))
        self.media_type = self._read_header(data)
        self._data, self.size, self.sha256 = data, len(data), _sha256(data)

    @classmethod
    def from_url(cls, url: Any, *, name: str | None = None, detail: str | None = None) -> Self:
        """From a data URL or an http(s) URL. It opens nothing, so the text may be anyone's."""
        if not isinstance(url, str) or not _URL.match(url):
            raise ValueError(f"{cls.noun} needs a data URL or an http(s) URL, not {url!r:.60}")
        return cls(url, name=name, detail=detail)

    @classmethod
    def from_base64(cls, text: Any, *, name: str | None = None, detail: str | None = None) -> Self:
        """From base64, bare or in a data URL. It opens nothing."""
        if not isinstance(text, str):
            raise ValueError(f"the data of {cls.noun} must be base64 text")
        return cls(cls._decode(text), name=name, detail=detail)

    @classmethod
    def stored(cls, load: Callable[[], bytes], **facts: Any) -> Self:
        """One that was checked when it was stored. `load` is called on each use of its bytes."""
        media = cls.__new__(cls)
        vars(media).update(facts, _data=load)
        return media

    @property
    def data(self) -> bytes:
        """The original bytes."""
        if self._data is None:
            raise ValueError(f"{self.noun} is only a URL, which Pentagym never fetches")
        return self._data if isinstance(self._data, bytes) else self._data()

    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    def to_url(self) -> str:
        """A data URL, or a remote one's own."""
        return self.url or f"data:{self.media_type};base64,{self.base64()}"

    @property
    def label(self) -> str:
        """For people, where it cannot be shown."""
        return f"{self.kind} {self.url or self.name or self.sha256[:12]}"

    def portable(self) -> Self:
        """In a format that providers take."""
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Media) and (self.kind, self.sha256) == (other.kind, other.sha256)

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(sha256={self.sha256!r})"

    def __fingerprint__(self) -> Description:
        return Description(self.kind, sha256=self.sha256)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """With its bytes, as another machine cannot read this one's run folder."""
        return vars(self) if self.url else vars(self) | {"_data": self.data}

    def _read_header(self, data: bytes) -> str:
        """Check the bytes, and return their media type."""
        raise TypeError("use Image, Pdf or Audio")

    def _bytes_of(self, source: Any) -> bytes:
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, str) and _URL.match(source):
            return self._decode(source)
        if not isinstance(source, str | os.PathLike):
            raise ValueError(f"{self.noun} cannot be made from {type(source).__name__}")
        path = Path(source)
        try:
            if not path.is_file():  # a pipe or a device would never end
                raise ValueError(f"there is no file {str(path)!r:.200}")
            self._check_size(path.stat().st_size)
            return path.read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read {str(path)!r:.200}: {error.strerror}") from None

    @classmethod
    def _decode(cls, text: str) -> bytes:
        head = ";base64"
        if text[:5].lower() == "data:":
            head, _, text = text.partition(",")
        if len(text) > 2 * MAX_BYTES:  # nearer the limit, the decoded size decides
            cls._check_size(len(text) * 3 // 4)
        if not head.lower().endswith(";base64"):
            return unquote_to_bytes(text)
        try:
            return base64.b64decode(text, validate=True)
        except ValueError:  # perhaps in lines, unpadded, or in the alphabet for URLs
            text = "".join(text.split()).rstrip("=")
        try:
            return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
        except ValueError:
            raise ValueError(f"the data of {cls.noun} is not valid base64") from None

    @classmethod
    def _check_size(cls, size: int) -> None:
        if size > MAX_BYTES:
            raise ValueError(f"{cls.noun} of {size:,} bytes is over the limit of {MAX_BYTES:,}")


class Image(Media):
    """A PNG, JPEG, GIF, WebP, BMP or TIFF image. Only its header is read until `pil` is called."""

    kind, noun = "image", "an image"

    width: int = 0
    height: int = 0
    """As the header gives them, before any EXIF rotation. A remote image has 0."""

    def pil(self) -> "PIL.Image.Image":
        """The pixels in RGB: upright, and on white where they were transparent."""
        import PIL.Image

        pixels = self._decoded()
        if not pixels.has_transparency_data:
            return pixels.convert("RGB")
        white = PIL.Image.new("RGBA", pixels.size, "white")
        return PIL.Image.alpha_composite(white, pixels.convert("RGBA")).convert("RGB")

    def portable(self) -> Self:
        """BMP and TIFF become PNG."""
        if self.url or self.media_type in WEB_TYPES:
            return self
        return type(self)(self._decoded(), detail=self.detail)

    def _decoded(self) -> "PIL.Image.Image":
        opened = _open(self.data)
        try:
            animated = opened.format != "MPO" and getattr(opened, "is_animated", False)
            pixels = _upright(opened)
        except Exception as error:  # decoders raise many types
            raise ValueError(f"an image is damaged: {error}") from None
        if animated:
            raise ValueError("an image is animated: give each frame as an image of its own")
        if pixels.mode.startswith("I;16"):  # which `convert` would clip, not scale
            if 0 < cast("int", (wide := pixels.convert("I")).getextrema()[1]) < 1 << 12:
                raise ValueError("a 16-bit image uses at most 12 bits, so it would look black")
            return wide.point(lambda value: value / 257).convert("L")
        if pixels.mode in ("I", "F"):
            raise ValueError("an image has 32-bit samples, whose range is unknown")
        return pixels

    def _bytes_of(self, source: Any) -> bytes:
        if not is_pillow(source):
            return super()._bytes_of(source)
        _check_pixels(*source.size)
        if source.mode in ("I", "F"):
            raise ValueError("an image has 32-bit samples, whose range is unknown")
        try:
            plain = _upright(source)
            plain = plain if plain.mode in _PNG_MODES else plain.convert("RGBA")
            plain.save(encoded := io.BytesIO(), "PNG")
        except (OSError, SystemError) as error:
            raise ValueError(f"an image is damaged: {error}") from None
        return encoded.getvalue()

    def _read_header(self, data: bytes) -> str:
        opened = _open(data)
        self.width, self.height = opened.size
        if opened.format == "TIFF" and getattr(opened, "is_animated", False):
            raise ValueError("a TIFF has several pages: give each as an image of its own")
        # A phone's JPEG with a preview inside opens as MPO.
        return f"image/{opened.format}".lower().replace("mpo", "jpeg")


class Pdf(Media):
    kind, noun = "pdf", "a PDF"

    def _read_header(self, data: bytes) -> str:
        if b"%PDF-" not in data[:1024]:
            raise ValueError("a file is not a PDF, and other documents are not supported")
        return "application/pdf"


class Audio(Media):
    kind, noun = "audio", "audio"

    def _read_header(self, data: bytes) -> str:
        for media_type, start in _AUDIO.items():
            if start.match(data):
                return media_type
        raise ValueError("audio must be WAV, MP3, FLAC or Ogg")


KINDS: dict[str, type[Media]] = {each.kind: each for each in (Image, Pdf, Audio)}


def class_of(media_type: Any) -> type[Media] | None:
    """The class for what a label such as image/png or a data URL claims to be."""
    label = str(media_type)[:40].lower().removeprefix("data:")
    return Pdf if label.startswith("application/pdf") else KINDS.get(label.partition("/")[0])


def is_pillow(value: Any) -> bool:
    """It does not import Pillow."""
    return any((k.__module__, k.__name__) == ("PIL.Image", "Image") for k in type(value).__mro__)


def with_images(value: Any, within: tuple[int, ...] = ()) -> Any:
    """With an `Image` in place of each Pillow image, at any depth. Without any, the same object."""
    if type(value) in _SCALARS or id(value) in within or len(within) > _DEEPEST:
        return value
    if not isinstance(value, dict | list | tuple):
        return Image(value) if is_pillow(value) else value
    old = value.values() if isinstance(value, dict) else value
    if _SCALARS.issuperset(map(type, old)):
        return value
    new = [with_images(item, (*within, id(value))) for item in old]
    if all(map(operator.is_, new, old)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return new if isinstance(value, list) else tuple(new)


def any_media(source: bytes | str | Path) -> Media:
    """Of the kind that its bytes show. Text is base64, bare or in a data URL, and never a path."""
    errors = []
    for kind in KINDS.values():
        try:
            return kind.from_base64(source) if isinstance(source, str) else kind(source)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _open(data: bytes) -> "PIL.Image.Image":
    import PIL.Image

    try:
        opened = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise ValueError(f"an image is over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception:  # decoders raise many types
        raise ValueError("an image is damaged, or not PNG, JPEG, GIF, WebP, BMP or TIFF") from None
    _check_pixels(*opened.size)
    return opened


def _upright(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """A copy without metadata. `exif_transpose` writes the EXIF again, which fails on odd tags."""
    from PIL.ExifTags import Base
    from PIL.Image import Transpose

    image.load()  # which itself turns a TIFF
    turn = _TURNS.get(image.getexif().get(Base.Orientation, 1))
    pixels = image.transpose(Transpose[turn]) if turn else image.copy()
    pixels.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return pixels


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"an image of {width} x {height} is over the limit of {MAX_PIXELS:,} pixels"
        )


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
