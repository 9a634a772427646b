import pytest

from pentagym.core.errors import InputError
from pentagym.hub.sources import Folder, Package, Repository, parse


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("riddles", Package("riddles", "riddles", "")),
        ("riddles[hard]>=1.2,<2", Package("riddles[hard]>=1.2,<2", "riddles", "[hard]")),
        ("git+https://example.com/a.git@v1", Repository("https://example.com/a.git", "v1")),
        ("ssh://git@example.com/a@team/x", Repository("ssh://git@example.com/a", "team/x")),
        ("git@example.com:a/b.git@v1", Repository("git@example.com:a/b.git", "v1")),
        ("file:///a#subdirectory=b/c", Repository("file:///a", "", "b/c")),
        ("hf:spaces/a/b@v1", Repository("https://example.com/spaces/a/b", "v1")),
    ],
)
def test_forms(text, expected, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://example.com/")
    assert parse(text) == expected


def test_a_folder_comes_before_a_package_and_its_name_is_only_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("riddles", "a b; $(c)"):
        (tmp_path / name).mkdir()
        assert parse(name) == Folder(tmp_path.resolve() / name)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "--index-url=x",
        "a --pre",
        "a; touch b",
        "a; os_name == 'posix'",
        "a @ ./b",
        "a===b",
        "a==1+b.zip ",
        "a\n-r b",
        "./missing",
        "env.py",
        "archive.tar.gz",
        "PentaGym[math]",
        "ext::sh -c true",
        "ext://a/b",
        "ssh://-oProxyCommand=x/a",
        "file:///a@--upload-pack=x",
        "file:///a#subdirectory=../b",
        "hf:only-a-name",
        "https://me:s3cret/more@example.com/a",
        "https:/me:s3cret@example.com/a",
        "htps://me:s3cret@example.com/a",
    ],
)
def test_anything_else_is_refused_without_repeating_a_password(text):
    with pytest.raises(InputError) as error:
        parse(text)
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("url", ["https://s3cret@example.com/a", "https://example.com/a?t=s3cret"])
def test_tokens_are_left_out_of_what_is_shown(url):
    assert parse(url).public_url == "https://example.com/a"
    assert "s3cret" not in repr(parse(url))
