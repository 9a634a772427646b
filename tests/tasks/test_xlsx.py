import datetime
import gzip
import io
import zipfile

import pytest

from pentagym.core.task import Task
from pentagym.tasks import from_file
from pentagym.tasks.formats import xlsx

openpyxl = pytest.importorskip("openpyxl")

ROWS = [["prompt", "answer"], ["a", 1], ["b", 2]]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def packed(book, old=b"", new=b""):
    """The file's bytes, with an edit to its XML for what openpyxl cannot write."""
    saved, edited = io.BytesIO(), io.BytesIO()
    book.save(saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(edited, "w") as target:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for part in source.namelist():
            target.writestr(part, source.read(part).replace(old, new))
    return edited.getvalue()


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "000", "007"),
        (-7, "000", "-007"),
        ("007", "@", "007"),
        (1.5, "0.00", "1.50"),
        (1.234, "0.0", "1.234"),
        (1234.5, "#,##0.00", "1234.50"),
        (0.07, "0%", "7%"),
        (0.5, "0%", "50%"),
        (42.0, "General", "42"),
        (0, "General", "0"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-7, "General", "0.0000001"),
        (False, "General", "false"),
        (datetime.date(2024, 3, 15), "dd/mm/yyyy", "2024-03-15"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_a_cell_reads_as_typed(save, value, number_format, text):
    book = workbook(S=[["prompt", "answer"], ["p", value]])
    book["S"]["B2"].number_format = number_format
    (task,) = from_file(save("t.xlsx", packed(book)))
    assert task.answer == text


def test_a_table_among_titles_notes_and_blank_cells(save):
    rows = [["Quiz"], [], [], [None, "Question ", "Label", "Note"], [None, "a", 1], [], [None, "b"]]
    book = workbook(Notes=[["Read me", "=1/0"]], Old=ROWS, S=rows)
    book["Old"].sheet_state = "hidden"
    book["S"].merge_cells("A1:D2")
    tasks = [Task("a", "1", "0", {"note": ""}), Task("b", None, "1", {"note": ""})]
    assert list(from_file(save("t.xlsx.gz", gzip.compress(packed(book))))) == tasks


def test_two_sheets_of_tasks_need_a_choice(save, refusal):
    path = save("t.xlsx", packed(workbook(Train=ROWS, Test=[["prompt"], ["c"]])))
    assert "more than one sheet holds tasks: 'Train', 'Test'" in refusal(path)
    assert "no sheet 'Dev'; found 'Train', 'Test'" in refusal(path, sheet="Dev")
    assert refusal(path, sheet="train").endswith("Did you mean Train?")
    assert [task.prompt for task in from_file(path, sheet="Test")] == ["c"]


def test_a_wrong_stored_size_loses_no_rows(save):
    path = save("t.xlsx", packed(workbook(S=ROWS), b'ref="A1:B3"', b'ref="A1:A2"'))
    assert [task.answer for task in from_file(path)] == ["1", "2"]


@pytest.mark.parametrize(
    ("stored", "answer"), [(b"><f>1+1</f><v>2</v>", "2"), (b' t="str"><f>1+1</f><v></v>', None)]
)
def test_a_formula_gives_its_stored_value(save, stored, answer):
    book = workbook(S=[["prompt", "answer"], ["a", "=1+1"]])
    (task,) = from_file(save("t.xlsx", packed(book, b"><f>1+1</f><v />", stored)))
    assert task.answer == answer


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["c", "=1+1"], "cell B4 is a formula with no stored value"),
        (["c", "#N/A"], "cell B4 holds the error #N/A"),
        (["c", 3, "stray"], "the row has more cells"),
    ],
)
def test_a_bad_row_is_named(save, refusal, row, cause):
    path = save("t.xlsx", packed(workbook(S=[*ROWS, row])))
    assert refusal(path).startswith(f"t.xlsx, sheet 'S', row 4: {cause}")


def test_a_merged_answer_is_not_read_as_missing(save, refusal):
    book = workbook(S=ROWS)
    book["S"].merge_cells("B2:B3")
    assert "row 3: cells B2:B3 are merged" in refusal(save("t.xlsx", packed(book)))


def test_a_damaged_or_oversized_workbook(save, refusal, monkeypatch):
    content = packed(workbook(S=ROWS))
    assert "a damaged one" in refusal(save("t.xlsx", content[:-50]))
    monkeypatch.setattr(xlsx, "_MAX_WORKBOOK_BYTES", 100)
    assert "unpacks to more than the limit" in refusal(save("t.xlsx", content))
