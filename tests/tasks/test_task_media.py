"""Images in task files, data sets and rows."""

import csv
import json
import zipfile

import openpyxl
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
from made_media import PDF, SOUND, picture

import pentagym as pg
from pentagym.tasks import from_file, from_hub, generate, split
from pentagym.tasks.splits import find_leak

A, B = picture(1), picture(2, "JPEG")


@pytest.fixture
def read(tmp_path):
    folder = tmp_path / "set"
    (folder / "img").mkdir(parents=True)
    for name, item in {"img/a.png": A, "b.JPG": B, "c.pdf": PDF, "d.wav": SOUND, "e": A}.items():
        (folder / name).write_bytes(item.data)
    (tmp_path / "private.png").write_bytes(A.data)
    (folder / "link.png").symlink_to(tmp_path / "private.png")

    def read(row, **options):
        (folder / "t.jsonl").write_text(json.dumps({"prompt": "Q"} | row))
        (task,) = from_file(folder / "t.jsonl", **options)
        return task

    return read


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"image": "img/a.png"}, (A, "Q")),
        ({"Image Path": " img\\a.png "}, (A, "Q")),
        ({"image": "e"}, (A, "Q")),
        ({"image": ""}, ("Q",)),
        ({"image": "python:3.12", "prompt": "docker run <image>"}, ("docker run <image>",)),
        ({"image": B.to_url()}, (B, "Q")),
        ({"image": B.base64()}, (B, "Q")),
        ({"image": {"bytes": None, "path": "b.JPG"}}, (B, "Q")),
        ({"image_1": "b.JPG", "image_2": "e", "image_3": None}, (B, A, "Q")),
        ({"pdf": "c.pdf", "audio": "d.wav"}, (PDF, SOUND, "Q")),
        ({"images": "['e', 'b.JPG']", "prompt": "<image> or <image>?"}, (A, " or ", B, "?")),
        ({"images": ["e"], "prompt": user("Q", {"type": "image"})}, ("Q", A)),
        ({"prompt": ["Q", {"type": "image", "image": "b.JPG"}]}, ("Q", B)),
        ({"prompt": user({"type": "image_url", "image_url": {"url": "e"}})}, (A,)),
        ({"image": "http://127.0.0.1:9/x"}, (pg.Image("http://127.0.0.1:9/x"), "Q")),
        ({"image": "python:3.12"}, ("Q",)),
        ({"image": "", "prompt": "What is <image> in SVG?"}, ("What is <image> in SVG?",)),
    ],
)
def test_a_rows_media_is_in_its_prompt(read, row, parts):
    assert read(row).messages[0].parts == parts


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"image": "../private.png"}, "leads outside"),
        ({"image": "link.png"}, "leads outside"),
        ({"prompt": user({"type": "image", "path": "../private.png"})}, "leads outside"),
        ({"image": "missing.png"}, "in 'image', there is no file"),
        ({"image": "data:image/png;base64,AAAA"}, "damaged"),
        ({"images": ["e", "e"], "prompt": "<image>?"}, "1 places for images, and the row 2"),
        ({"prompt": user("Q", {"type": "image"})}, "no image"),
        ({"prompt": "<image> Q", "image": ""}, "no image"),
        ({"image": "e", "prompt": user("a") + user("b")}, "several user messages"),
        ({"image": "e", "prompt": " "}, "the prompt is empty"),
    ],
)
def test_bad_media_is_refused_with_its_line(read, row, error):
    with pytest.raises(pg.InputError, match=f"line 1: .*{error}"):
        read(row)


def test_the_columns_can_be_chosen(read, caplog):
    row = {"image": "e", "chart": "b.JPG"}
    assert read(row, media="Chart").messages[0].parts == (B, "Q")
    assert read(row, media="chart,image").data == {"image": A, "chart": B}
    assert read(row, prompt="image").messages[0].parts == (A,)
    assert (read(row, media="").prompt, caplog.text) == ("Q", "")
    assert read({"a_chart": "b.JPG"}).prompt == "Q"
    assert "'a_chart' names a file that the model is not shown" in caplog.text


def test_every_format_gives_the_same_tasks(tmp_path):
    for name, item in (("a.png", A), ("b.jpg", B)):
        (tmp_path / name).write_bytes(item.data)
    rows = [["question", "image"], ["Q", "a.png"], ["Q", "b.jpg"]]
    with (tmp_path / "t.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    stored = [{"question": "Q", "image": {"bytes": i.data, "path": "x"}} for i in (A, B)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), tmp_path / "t.parquet")
    sources = [from_file(tmp_path / f"t.{suffix}") for suffix in ("csv", "xlsx", "parquet")]
    assert len({source.scan() for source in sources}) == 1
    assert [task.messages[0].parts for task in sources[2]] == [(A, "Q"), (B, "Q")]

    book.active.append(["Q", None])
    book.save(tmp_path / "t.xlsx")
    with zipfile.ZipFile(tmp_path / "t.xlsx", "a") as archive:
        archive.writestr("xl/media/image1.png", A.data)
    with pytest.raises(pg.InputError, match=r"row 4: .* pictures in a workbook are not read"):
        sources[1].scan()


def test_a_data_sets_images_keep_their_bytes_and_their_paths_stay_inside(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "private.png").write_bytes(A.data)
    cells = [[{"bytes": i.data} for i in (B, A)], [{"path": str(tmp_path / "private.png")}]]
    features = datasets.Features(problem=datasets.Value("string"), images=[datasets.Image()])
    rows = [{"problem": "Q", "images": images} for images in cells]
    (tmp_path / "set").mkdir()
    table = pyarrow.Table.from_pylist(rows, schema=features.arrow_schema)
    pyarrow.parquet.write_table(table, tmp_path / "set/train.parquet")
    tasks = iter(from_hub(str(tmp_path / "set")))
    assert next(tasks).messages[0].parts == (B, A, "Q")
    with pytest.raises(pg.InputError, match=r"row 2: .*leads outside"):
        next(tasks)


def test_pillow_images_become_images(caplog):
    red = PIL.Image.new("RGB", (4, 4), "red")
    (made,) = generate(lambda rng: {"prompt": "Q", "image": red, "more": {"all": [red]}}, 1)
    assert made.messages[0].parts == (image := pg.Image(red), "Q")
    assert made.data == {"image": image, "more": {"all": [image]}}
    with pytest.raises(pg.InputError, match="'chart' holds media that the prompt does not show"):
        list(generate(lambda rng: {"prompt": "Q", "chart": red}, 1))
    (own,) = generate(lambda rng: pg.Task("Q", red, data={"screenshot": red}), 1)
    assert (own.prompt, own.answer, own.data) == ("Q", image, {"screenshot": image})
    assert "only if a tool returns it" in caplog.text


def test_equal_text_with_another_image_is_another_task():
    tasks = [pg.Task(["Is  it", picture(n), "red?"], "no") for n in range(30)]
    train, held_out = split(tasks, held_out=0.5)
    assert 5 < len(list(held_out)) < 25
    assert find_leak(train, held_out) is None
    respaced = pg.Task(["Is it", next(iter(train)).messages[0].images[0], "red?"], "no")
    assert len(find_leak(train, generate(lambda rng: respaced, 1)).ids) == 1
