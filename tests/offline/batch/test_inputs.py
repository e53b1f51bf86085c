"""Batch input parsing: delimiters, encodings, headers and directories."""

from datetime import date

import pytest

from serving.errors import InvalidRequest
from serving.files.table import TableLayout
from serving.offline.batch.inputs import BatchInputs, RowReader
from tests.files.samples import write_workbook

ROWS = [{"id": "007", "review": "Good, cheap; 很好"}, {"id": "008", "review": 'A "fine"\nflask'}]
CSV = 'id,review\n007,"Good, cheap; 很好"\n008,"A ""fine""\nflask"\n'
SEMICOLON_CSV = 'id;review\n007;"Good, cheap; 很好"\n008;"A ""fine""\nflask"\n'
TSV = 'id\treview\r\n007\tGood, cheap; 很好\r\n008\t"A ""fine""\nflask"\r\n'


@pytest.fixture
def read_input(tmp_path):
    def read_input(content, name="in.csv", **layout):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return BatchInputs(RowReader(tmp_path / name, TableLayout(**layout)))

    return read_input


def list_fields(inputs):
    return [row.fields for row in inputs]


def list_model_inputs(inputs):
    return [inputs.get_model_input(row) for row in inputs]


@pytest.mark.parametrize("columns", [(), ["REVIEW "]])
@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.rstrip(),
        "\ufeff" + CSV,
        SEMICOLON_CSV,
        TSV,
        "sep=;\r\n" + SEMICOLON_CSV,
        "\n,\n" + CSV.replace("008", ",\n\n008") + " , \n",
        'id,review,,\n007,"Good, cheap; 很好",,\n008,"A ""fine""\nflask",,\n',
        ',id,review\n,007,"Good, cheap; 很好"\n,008,"A ""fine""\nflask"\n',
        'id, review \n007, "Good, cheap; 很好"\n008, "A ""fine""\nflask"\n',
    ],
)
def test_csv_dialects_parse_to_same_rows(read_input, content, columns):
    assert list_fields(read_input(content, columns=columns)) == ROWS


@pytest.mark.parametrize("title", ["三月评论\n", "March reviews,\n,\n", "March reviews\n\n"])
def test_title_row_is_skipped_only_if_header_is_unambiguous(read_input, title):
    assert list_fields(read_input(title + CSV, columns=["review"])) == ROWS
    line = title.count("\n") + 1
    with pytest.raises(InvalidRequest, match=f"if it is a title, pass --header-line {line}"):
        read_input(title + CSV)
    assert list_fields(read_input(title + CSV, header_line=line)) == ROWS


def test_data_cell_matching_column_name_is_not_header(read_input):
    assert read_input("id,kind\n1,output\n2,input\n3,other\n").row_count == 3


@pytest.mark.parametrize(("encoding", "text"), [("gb18030", CSV), ("utf-16", TSV), ("utf-16-le", "a,b\n1,2\n")])
def test_non_utf8_input_requires_encoding_option(read_input, encoding, text):
    with pytest.raises(InvalidRequest, match=r"is not utf-8 text .* --encoding .*gb18030"):
        read_input(text.encode(encoding), "in.txt")
    assert list_fields(read_input(text.encode(encoding), "in.txt", encoding=encoding)) == list_fields(read_input(text))


def test_single_column_preserves_commas_and_first_row(read_input):
    assert list_model_inputs(read_input("Input\nGood, cheap\nBad\n")) == ["Good, cheap", "Bad"]
    with pytest.raises(InvalidRequest, match="a header or the first input"):
        read_input("很好\n不好\n")
    assert list_model_inputs(read_input("很好\n不好\n", header_line=0)) == ["很好", "不好"]
    text = "Good, cheap\nBad\nFine; or not\n"
    assert list_model_inputs(read_input(text, "in.txt", header_line=0)) == text.splitlines()


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        (['"Best kettle ever', "Headphones broke", 'Monitor is 27"', "Lovely mug"], "line 2"),
        (["ok", '"Unbreakable" mug arrived broken'], "line 3"),
        (["ok", '"Never closed', "fine"], "line 3"),
    ],
)
def test_unpaired_quote_in_tsv_is_literal_text(read_input, cells, note):
    inputs = read_input("id\tinput\n" + "".join(f"{id}\t{cell}\n" for id, cell in enumerate(cells)), "in.tsv")
    assert list_model_inputs(inputs) == cells
    assert note in inputs.reader.notes["quotes"]


def test_ambiguous_quote_requires_quotes_option(read_input):
    content = 'id\tinput\n1\t"a\tb\nc"\n'
    with pytest.raises(InvalidRequest, match="--quotes or --no-quotes"):
        read_input(content, "in.tsv")
    assert list_model_inputs(read_input(content, "in.tsv", quotes=True)) == ["a\tb\nc"]
    assert list_model_inputs(read_input('"id"\t"input"\n"1"\t"a\nb\tc"\n', "in.tsv")) == ["a\nb\tc"]
    assert list_model_inputs(read_input('id,input\n1,"Unbreakable" mug\n', quotes=False)) == ['"Unbreakable" mug']


@pytest.mark.parametrize(
    "content",
    [
        "2026-03-02,Kettle\n2026-03-03,Mug\n",
        "Great kettle, boils fast\nBad headphones, broke in a week\nLovely mug\n",
        "ORD-17,Kettle\nORD-4821,Mug\n",
        "Ann,The kettle boils fast\nBob,Lovely mug\n",
        "ann@example.com;Kettle\nbob@example.com;Mug\n",
        "Kettle,£4.50\nMug,£12\n",
        "Kettle,good\nMug,bad\nLamp,good\n",
        "小王,水壶很好。\n小李,耳机坏了\n",
    ],
)
def test_data_like_first_row_requires_header_line_option(read_input, content):
    with pytest.raises(InvalidRequest, match="a header or the first input"):
        read_input(content)
    assert read_input(content, header_line=0).row_count == content.count("\n")


def test_multiword_column_names_are_detected_as_header(read_input):
    header = "Order no.,Date of last order,Address line 1,What did you think of it?\n"
    assert read_input(header + "17,2026-03-02,4 Mill Lane,It boils very fast\n").row_count == 1


def test_worksheet_cells_are_read_as_displayed_text(tmp_path):
    cells = [None, (417, "00000"), "Good_x000D_", (date(2026, 2, 3), "dd/mm/yy"), (0.15, "0%"), 0.1 + 0.2, True]
    rows = [["March"], [], [None, "id", "input", "on", "share", "price", "paid"], cells, [" "]]
    sheets = {"Empty": [], "Cover": [["Exported today"]], "Reviews": rows, "Other": [["input"], [1e20]]}
    file = write_workbook(tmp_path / "in.xlsx", **sheets)
    inputs = BatchInputs(RowReader(file, TableLayout()))
    expected = {"id": "00417", "input": "Good\r", "on": "2026-02-03", "share": "15%", "price": "0.3", "paid": "TRUE"}
    assert list_fields(inputs) == [expected]
    assert "not ['Cover', 'Other']" in inputs.reader.notes["sheets"]
    assert list_model_inputs(BatchInputs(RowReader(file, TableLayout(sheet="other")))) == ["1" + "0" * 20]
    with pytest.raises(InvalidRequest, match="no sheet 'May'"):
        RowReader(file, TableLayout(sheet="May"))


def test_short_rows_and_unnamed_columns_are_preserved(read_input):
    assert list_fields(read_input(",input,size,\n0,a\n1,b,2,check\n")) == [
        {"column 1": "0", "input": "a", "size": ""},
        {"column 1": "1", "input": "b", "size": "2", "column 4": "check"},
    ]


@pytest.mark.parametrize(
    ("name", "content", "layout", "message"),
    [
        ("in.csv", CSV + "009,Good, cheap\n", {}, "line 5: the row has 3 cells"),
        ("in.csv", CSV + '009,"open\n010,b\n', {}, "line 5: malformed quoted cell"),
        ("in.csv", "1,Good\n2,Bad\n", {}, "a header or the first input"),
        ("in.csv", "a,b,a\n1,2,3\n", {}, "two columns are named 'a'"),
        ("in.csv", CSV, {"columns": ["text"]}, "no column 'text': its columns are 'id', 'review'"),
        ("in.csv", CSV, {"encoding": "ansi!"}, "--encoding: unknown encoding"),
        ("in.csv", "a,b\n", {}, "has no rows"),
        ("in.csv", "", {}, "has no rows"),
        ("in.xls", "PK", {}, 'save as .xlsx or "CSV UTF-8"'),
        ("in.xlsx", "PK", {}, "is corrupt or is not an Excel workbook"),
        ("in.jsonl", '{\n"input": "a"\n}', {}, "line 1: not valid JSON"),
        ("in.jsonl", '"a"', {"delimiter": ";"}, "apply to tables"),
    ],
)
def test_invalid_input_file_raises_specific_error(read_input, name, content, layout, message):
    with pytest.raises(InvalidRequest, match=message):
        read_input(content, name, **layout)


def test_model_input_follows_column_selection(read_input):
    assert list_model_inputs(read_input(CSV)) == ROWS
    assert list_model_inputs(read_input(CSV, columns=["review"])) == [row["review"] for row in ROWS]
    lines = '\ufeff{"id": 1, "input": "a\u2028b"}\r\n\r\n"c"\n{"input": {"title": "d"}}\n{"input": 0}'
    assert list_model_inputs(read_input(lines, "in.JSONL")) == ["a\u2028b", "c", {"title": "d"}, "0"]


def test_directory_is_read_in_sorted_order(tmp_path):
    (tmp_path / "sub").mkdir()
    documents = {"b.TXT": "\ufeff二".encode(), "a.md": b"one\r\nline\r\n", "sub/c.txt": "三".encode("gb18030")}
    for name, content in (documents | {"d.png": b"", ".x": b""}).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    inputs = BatchInputs(RowReader(tmp_path, TableLayout()))
    *valid_inputs, invalid_input = inputs
    texts = [(row.fields["file"], inputs.get_model_input(row).text) for row in valid_inputs]
    assert texts == [("a.md", "one\nline"), ("b.TXT", "二")]
    with pytest.raises(InvalidRequest, match=r"^sub/c\.txt is not utf-8 text .*--encoding"):
        inputs.get_model_input(invalid_input)
    assert "2, such as loop" in inputs.reader.notes["files"]


def test_input_modified_during_run_raises(read_input, tmp_path):
    inputs = read_input(CSV)
    (tmp_path / "in.csv").write_text(CSV.replace("007", "006"))
    with pytest.raises(InvalidRequest, match="changed while it was being read"):
        list(inputs)
