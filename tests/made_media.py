"""Small images, a PDF and a sound, and seeded conversations that hold them."""

import io
import wave
from functools import cache

import PIL.Image

from pentagym import Audio, Image, Message, Pdf, ToolCall


def encoded(pixels, format="PNG", **options):
    pixels.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


@cache
def picture(n=0, format="PNG"):
    return Image(encoded(PIL.Image.new("RGB", (8 + n, 6), (40 * n % 256, 90, 200)), format))


def _silence():
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16))
    return stream.getvalue()


PDF = Pdf(b"%PDF-1.4\n%%EOF\n", name="bill.pdf")
SOUND = Audio(_silence())
REMOTE = Image("http://127.0.0.1:9/cat.png")
TEXTS = ["Look:", " and 東京 ", "\n\nnext\n\n", "data:image/png;base64,AAAA", "<image>", "😀 x"]


def random_parts(random, media):
    """No two texts are neighbours, as those are joined."""
    parts = []
    for _ in range(random.randint(1, 5)):
        text = not (parts and isinstance(parts[-1], str)) and random.random() < 0.5
        parts.append(random.choice(TEXTS if text else media))
    return parts


def random_conversation(random, media):
    messages = [Message.of("user", *random_parts(random, media))]
    for turn in range(random.randint(0, 3)):
        calls = [ToolCall(f"c{turn}_{n}", "look", "{}") for n in range(random.randint(0, 3))]
        messages.append(Message("assistant", "Hm.", tuple(calls)))
        for call in calls:
            messages.append(Message.of("tool", *random_parts(random, media), tool_call_id=call.id))
        if not calls:
            messages.append(Message.of("user", *random_parts(random, media)))
    return messages


def media_of(messages):
    return [item for message in messages for _, item in message.media]
