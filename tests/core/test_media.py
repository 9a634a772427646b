"""Images, PDFs and audio: what is taken, and that the dialects carry them."""

import io
import os
import pickle
import struct
import zlib
from random import Random

import PIL.Image
import PIL.ImageOps
import pytest
from made_media import (
    PDF,
    REMOTE,
    SOUND,
    encoded,
    media_of,
    picture,
    random_conversation,
    random_parts,
)

from pentagym import Image, Message, Pdf, Task
from pentagym.core import jsonio, media
from pentagym.core.dialects import anthropic, chat, responses
from pentagym.core.history import match_history, message_digest
from pentagym.core.rollout import Turn
from pentagym.system.files import path_inside

IMAGES = [picture(0), picture(1, "JPEG"), picture(2, "GIF"), picture(3, "WEBP"), REMOTE]


def sent_and_read(dialect, messages):
    raw = jsonio.loads(jsonio.dumps(dialect.write_request("m", messages)))
    return list(dialect.read_request(raw).messages)


def test_every_source_gives_the_same_image(tmp_path):
    image = picture(1)
    (path := tmp_path / "named.jpg").write_bytes(image.data)
    wrapped = "data:image/gif;base64," + "\n".join(image.base64().rstrip("="))
    for source in (image.data, path, str(path), image.to_url(), wrapped, image.pil()):
        made = pickle.loads(pickle.dumps(Image(source)))
        assert (made, made.data, made.media_type) == (image, image.data, "image/png")
        assert (made.width, made.height) == (9, 6)


def test_pixels_are_upright_on_white_and_scaled():
    (exif := PIL.Image.Exif())[0x112] = 6
    turned = encoded(PIL.Image.new("RGB", (4, 2)), "JPEG", exif=exif)
    assert Image(turned).pil().size == (2, 4)
    assert Image(PIL.Image.open(io.BytesIO(turned))).pil().size == (2, 4)
    assert Image(PIL.Image.new("RGBA", (1, 1))).pil().getpixel((0, 0)) == (255, 255, 255)
    assert Image(PIL.Image.new("I;16", (1, 1), 257 * 100)).pil().getpixel((0, 0)) == (100,) * 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_once_even_if_its_exif_is_odd(orientation):
    (exif := PIL.Image.Exif())[0x112], exif[0x131] = orientation, "abc"
    data = encoded(PIL.Image.frombytes("L", (3, 2), bytes(range(0, 240, 40))), "JPEG", exif=exif)
    upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGB").tobytes()
    odd = data.replace(b"\x01\x31\x00\x02", b"\x01\x1a\x00\x02")  # text as the resolution
    assert odd != data
    for image in (Image(odd), Image(PIL.Image.open(io.BytesIO(odd))), Image(Image(odd).pil())):
        assert image.pil().tobytes() == upright


def claiming(width, height):
    data = picture().data
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def frames(format):
    first, second = (PIL.Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    return encoded(first, format, save_all=True, append_images=[second])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        *((claiming(side, side), "limit of 64,000,000") for side in (8001, 10_000, 60_000)),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not PNG"),
        (b"", "not PNG"),
        (frames("TIFF"), "several pages"),
        ("data:image/png;base64,@@@", "not valid base64"),
        ("no such file.png", "no file"),
        (7, "cannot be made from int"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_is_no_image_is_refused(source, cause):
    with pytest.raises(ValueError, match=cause):
        Image(source)


def test_what_cannot_be_decoded_whole_says_so():
    scan = PIL.Image.new("I;16", (1, 1), 4095)
    for data, cause in [
        (frames("GIF"), "animated"),
        (claiming(9, 900), "damaged"),
        (scan, "black"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Image(data).pil()
    with pytest.raises(ValueError, match="never fetches"):
        REMOTE.pil()


def test_too_many_bytes_are_refused_and_a_pipe_is_not_read(tmp_path, monkeypatch):
    image = picture()
    (tmp_path / "a.png").write_bytes(image.data)
    monkeypatch.setattr(media, "MAX_BYTES", 20)
    for source in (image.data, image.to_url(), tmp_path / "a.png"):
        with pytest.raises(ValueError, match="over the limit of 20"):
            Image(source)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="no file"):
        Image(tmp_path / "pipe")


def test_a_path_cannot_leave_its_folder(tmp_path):
    (folder := tmp_path / "tasks").mkdir()
    (folder / "out").symlink_to(tmp_path)
    (folder / "in").symlink_to("a.png")
    for written in ("a.png", "in", "sub/../a.png", str(folder / "a.png")):
        assert path_inside(folder, written) == folder.resolve() / "a.png"
    for written in ("../a.png", "out/a.png", str(tmp_path / "a.png"), "../tasks2/a", "a\0"):
        with pytest.raises(ValueError, match="outside"):
            path_inside(folder, written)


def test_reading_a_message_opens_no_path(tmp_path):
    (path := tmp_path / "a.png").write_bytes(picture().data)
    for name in (str(path), path.as_uri()):
        for part in [
            {"type": "image_url", "image_url": {"url": name}},
            {"type": "input_image", "image_url": name},
            {"type": "image", "source": {"type": "url", "url": name}},
            {"type": "input_file", "file_url": name},
            {"type": "file", "file": {"file_data": name}},
            *({"type": "image", field: name} for field in ("image", "url", "path", "data")),
        ]:
            with pytest.raises(ValueError, match=r"needs a data URL|base64|damaged|not a PDF"):
                chat.read_message({"role": "user", "content": [part]})


def test_parts_keep_their_places():
    for seed in range(200):
        parts = random_parts(Random(seed), [*IMAGES, PDF, SOUND, Pdf("http://127.0.0.1:9/a")])
        message = Message.of("user", *parts)
        assert list(message.parts) == parts
        assert message.content == "\n\n".join(part for part in parts if isinstance(part, str))
        assert chat.read_message(chat.write_message(message)) == message
        doubled = [part * 2 if isinstance(part, str) else part for part in parts]
        assert list(message.map_text(lambda text: text * 2).parts) == doubled
    assert Task(["a", picture()]).messages == [Message.of("user", "a", picture())]


@pytest.mark.parametrize("dialect", [responses, anthropic])
def test_a_conversation_round_trips(dialect):
    for seed in range(100):
        messages = random_conversation(Random(seed), [*IMAGES, PDF])
        assert sent_and_read(dialect, messages) == messages


def test_chat_sends_the_media_of_tool_results_after_them():
    for seed in range(100):
        messages = random_conversation(Random(seed), [*IMAGES, PDF, SOUND])
        read = sent_and_read(chat, messages)
        assert media_of(read) == media_of(messages)
        assert not media_of(message for message in read if message.role == "tool")
        for at, message in enumerate(read):
            results = read[at + 1 : at + 1 + len(message.tool_calls)]
            assert [r.tool_call_id for r in results] == [call.id for call in message.tool_calls]
        if not media_of(message for message in messages if message.role == "tool"):
            assert read == messages


@pytest.mark.parametrize("dialect", [chat, responses, anthropic])
def test_a_scan_is_sent_as_png_and_labels_survive(dialect):
    scan, low = picture(2, "TIFF"), Image(picture().data, detail="low")
    [read] = sent_and_read(dialect, [Message.of("user", scan, low, PDF)])
    png, image, pdf = read.parts
    assert (png.media_type, png.pil().tobytes()) == ("image/png", scan.pil().tobytes())
    assert (image.detail, pdf.name) == (None if dialect is anthropic else "low", "bill.pdf")


@pytest.mark.parametrize(
    ("dialect", "role", "item", "name"),
    [
        (anthropic, "user", SOUND, "audio"),
        (responses, "user", SOUND, "audio"),
        (chat, "user", Pdf("http://127.0.0.1:9/a.pdf"), "a PDF at a URL"),
        (anthropic, "system", picture(), "an image"),
        (anthropic, "assistant", picture(), "an image"),
        (responses, "assistant", picture(), "an image"),
    ],
)
def test_what_an_api_lacks_is_refused_by_name(dialect, role, item, name):
    with pytest.raises(ValueError, match=f"cannot take {name}"):
        dialect.write_request("m", [Message.of(role, "a", item)])


def test_a_reply_with_media_is_not_read_without_it():
    part = {"type": "image_url", "image_url": {"url": picture().to_url()}}
    for fields in ({"content": [part]}, {"content": "a", "images": [part]}, {"audio": {"id": "a"}}):
        with pytest.raises(ValueError, match="the reply holds"):
            chat.read_response({"choices": [{"message": {"role": "assistant"} | fields}]})


def test_another_image_is_another_message():
    one, other = (Message.of("user", "What is it?", picture(n)) for n in range(2))
    reply, more = Message("assistant", "A box."), Message("user", "Sure?")
    turns = [Turn(None, (one,), reply)]
    echo = chat.read_message(chat.write_message(one))
    assert match_history(turns, [echo, reply, more]).parent == 0
    assert match_history(turns, [other, reply, more]).parent is None
    assert message_digest(echo) == message_digest(one) != message_digest(other)
    assert message_digest(more) == hash(("user", "Sure?", ()))
