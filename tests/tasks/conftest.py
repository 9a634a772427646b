import pytest

from pentagym.core.errors import InputError
from pentagym.tasks import from_file


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def refusal():
    """The message with which a file is refused, without the file's folder."""

    def refusal(path, **options):
        with pytest.raises(InputError) as caught:
            from_file(path, **options).scan(limit=1)
        message = str(caught.value)
        assert "\n" not in message
        assert message.startswith(str(path))
        return message.removeprefix(f"{path.parent}/")

    return refusal
