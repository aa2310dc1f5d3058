import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from stream import import_split, open_store

X = [[0.5, -1.25, 3], [2, 0.125, 4], [1000, 7.5, 5], [0, 0.25, 6]]
BODY = "0.5,-1.25,3,cat\n2,0.125,4,dog\n1e3,7.5,5,cat\n0,0.25,6,emu\n"
CLEAN = "a,b,c,label\n" + BODY
LABELS = ["cat", "dog", "cat", "emu"]
FEATURES = "".join(line[:-4] + "\n" for line in BODY.splitlines())


def each_line(text, change):
    return "".join(change(i, line) + "\n" for i, line in enumerate(text.splitlines()))


def imported(feature_store, files, *options, features="x.csv"):
    for name, content in files.items():
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    feature_store("import", "s", "--features", features, *options)
    return open_store("s")["train"]


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "two indexes": each_line(
        CLEAN, lambda i, line: f"{i},{i},{line}" if i else f",Unnamed: 0,{line}"
    ),
    "spaces": CLEAN.replace(",", "  "),
    "comma and space": CLEAN.replace(",", ", "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": CLEAN.replace(",", " ").replace(".", ","),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "typeset minus": CLEAN.replace("-", "\u2212"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "no last newline": CLEAN.strip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + ",,,\n",
    "quoted": each_line(CLEAN, lambda _, line: '"' + line.replace(",", '","') + '"'),
    "markdown fence": f"```csv\n{CLEAN}```\n",
    "title": "Garden objects\n\n" + CLEAN,
    "padded title": "Garden objects,,,\n" + CLEAN,
    "excel's hint": "sep=,\n" + CLEAN,
    "upper case": CLEAN.replace("label", "Label"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "numpy header": "# " + CLEAN,
    "pandas index": each_line(CLEAN, lambda i, line: f"{i - 1 if i else ''},{line}"),
    "numbered columns": CLEAN.replace("a,b,c", "600,400,500"),
    "wavenumbers": CLEAN.replace("a,b,c", "3999.5,3998.1,3996.7"),
    "pandas numbers": CLEAN.replace("a,b,c", "0,1,2"),
    "r row names": each_line(CLEAN, lambda i, line: f'"{i}",{line}' if i else line),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(feature_store, form):
    train = imported(feature_store, {"x.csv": SAVED[form]})
    assert train.features[:].tolist() == X
    assert train.column("labels").tolist() == LABELS


@pytest.mark.parametrize(
    ("text", "option"),
    [
        (BODY, "--labels=-1"),
        (BODY, "--labels=x.csv:3"),
        (CLEAN.replace("label", "species"), "--labels=species"),
        (CLEAN, "--labels=x.csv"),
    ],
)
def test_a_label_column_by_name_or_position(feature_store, text, option):
    train = imported(feature_store, {"x.csv": text}, option)
    assert (train.features[:].tolist(), train.column("labels").tolist()) == (X, LABELS)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("3\n70000\n3\n0\n", [3, 70000, 3, 0]),
        ("-1\n+1\n1\n-1\n", [-1, 1, 1, -1]),
        ("1.0\n2.000000e+00\n3\n1\n", [1, 2, 3, 1]),
        ("a b\na\xa0b\n\uff11\n1\n", ["a b", "a b", "1", "1"]),
        ("y\n1\n2\n3\n1\n", [1, 2, 3, 1]),
        ("0\n1\n2\n3\n1\n", [1, 2, 3, 1]),
        ("0\n1\n2\n3\n", [0, 1, 2, 3]),
        ("0\ncat\ndog\ncat\nemu\n", LABELS),
        (",0\n0,7\n1,8\n2,7\n3,9\n", [7, 8, 7, 9]),
        ("007\n7\n10\n7\n", ["007", "7", "10", "7"]),
        (
            "label\nred fox\nred deer\nred fox\nsea cow\n",
            ["red fox", "red deer", "red fox", "sea cow"],
        ),
        ("tench, Tinca\nemu\nemu\n#1\n", ["tench, Tinca", "emu", "emu", "#1"]),
        ('"a, b"\n"c\nd"\n"a, b"\n"e ""f"""\n', ["a, b", "c\nd", "a, b", 'e "f"']),
        ("file;class\na;1\nb;2\nc;x\nd;1\n", ["1", "2", "x", "1"]),
        ("\xe9\ne\u0301\nb\n\xe9\n", ["\xe9", "\xe9", "b", "\xe9"]),
        ("cat\n1\n2\n1\n", ["cat", "1", "2", "1"]),
    ],
)
def test_labels_in_their_own_file(feature_store, text, labels):
    options = ["--no-header"] if text.startswith(("cat", "a b")) else []
    train = imported(
        feature_store, {"x.csv": FEATURES, "y.txt": text}, "--labels", "y.txt", *options
    )
    assert (train.features[:].tolist(), train.column("labels").tolist()) == (X, labels)


def test_a_title_above_a_table_with_no_header(feature_store):
    files = {"x.csv": "Garden objects,,\n,,\n" + FEATURES, "y.txt": "1\n2\n1\n3\n"}
    assert imported(feature_store, files, "--labels", "y.txt").features[:].tolist() == X


def test_a_label_column_never_becomes_a_feature(feature_store):
    files = {"x.csv": "a,label,b\n1,0,2\n3,1,4\n", "y.txt": "5\n6\n"}
    train = imported(feature_store, files, "--labels", "y.txt")
    assert (train.features[:].tolist(), train.column("labels").tolist()) == (
        [[1, 2], [3, 4]],
        [5, 6],
    )


def test_ids_times_and_groups(feature_store):
    text = "id,when,user,a,b,label\nx.jpg,1970-01-02,ann,1,2,0\n"
    text += "y.jpg,1970-01-02T01:00+00:30,bo,3,4,1\n"
    train = imported(feature_store, {"x.csv": text}, "--times", "when", "--groups", "user")
    assert train.features[:].tolist() == [[1, 2], [3, 4]]
    assert [train.column(name).tolist() for name in ("ids", "times", "groups")] == [
        ["x.jpg", "y.jpg"],
        [86_400, 88_200],
        ["ann", "bo"],
    ]


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        ("", "1\n", "x.csv is empty"),
        ("a,b\n", "1\n", "x.csv is empty"),
        ("1\n2\n3\n", "1\n2\n3\n", "x.csv is 1-D"),
        ("1,2\n3,nan\n", "1\n2\n", "x.csv, row 1 (line 2): column 1 is NaN"),
        ("a,b\n1,2\n\n3,oops\n", "1\n2\n", "row 1 (line 4): 'oops' in column b"),
        ("1,,3\n4,5,6\n7,8,9\n", "1\n2\n3\n", "row 0 (line 1): '' in column 1"),
        ("NA,2,3\n4,5,6\n7,8,9\n", "1\n2\n3\n", "row 0 (line 1): 'NA' in column 0"),
        ("1,2,3\n4,5,6\n7,8\n1,2,3\n", "1\n2\n3\n4\n", "row 2 (line 3) has 2 fields"),
        ("1,2\n4,5,6\n7,8,9\n1,2,3\n", "1\n2\n3\n4\n", "row 0 (line 1) has 2 fields"),
        ("1,234\t2\n5,678\t3\n", "1\n2\n", "'1,234' may be a fraction or thousands"),
        ("1,2\n3,4\n", 'label\na\n"b\nc\n', "y.txt, line 3: a quote opens"),
        ("1,2\n3,4\n", 'label\n"a\nb\n"c\nd\n', "y.txt, line 2: a quote opens"),
        ("1,2\n3,4,,5\n6,7\n", "1\n2\n3\n", "row 1 (line 2) has 4 fields"),
        ('a,b\n1.5,2\n3,"1,5"\n', "1\n2\n", "'1,5' in column b is not a plain number"),
        ("a,b\n1,2\n3,4\nTotal,6\n", "1\n2\n3\n", "row 2 (line 4) is a row of totals"),
        ("1,2\n3,4\n5,6\n", "1\n#N/A\n2\n", "'#N/A' is a missing value"),
        ("1,2\n3,4\n", "1\n2\n3\n", "has 3 labels"),
        ('v\n"[1, 2]"\n"[3]"\n', "1\n2\n", "row 1 (line 3) has 1 values, but row 0 has 2"),
        ("v\n[1. 2. ... 8. 9.]\n[1. 2. ... 8. 9.]\n", "1\n2\n", "cut short when it was printed"),
        ("u;v\n[1, 2];[3, 4]\n[1, 2];[3, 4]\n", "1\n2\n", "--features x.csv:COLUMN"),
        ("1,2\n3,4\n", "species\ncat\ndog\n", "--header"),
        ("1,2\n3,4\n5,6\n", "1\nNaN\n2\n", "row 1 (line 2): 'NaN' is a missing value"),
        ("1,2\n3,4\n", "1,5\n2,6\n", "y.txt:COLUMN"),
        ("1,2\n3,4\n", "caf\xe9\nb\n", "y.txt, line 1: this is not UTF-8"),
    ],
)
def test_what_cannot_be_read_is_named(feature_store, features, labels, message):
    Path("x.csv").write_text(features)
    Path("y.txt").write_text(labels, "latin-1")
    assert message in feature_store.error("import", "s", "--features", "x.csv", "--labels", "y.txt")
    assert not Path("s").exists()


def test_columns_in_another_order_are_refused(feature_store):
    imported(feature_store, {"x.csv": CLEAN, "t.csv": CLEAN.replace("a,b,c", "b,a,c")})
    message = feature_store.error("import", "s", "--features", "t.csv", "--split", "test")
    assert "in another order" in message
    feature_store("import", "s", "--features", "t.csv", "--replace")


@pytest.mark.parametrize(
    "text",
    [
        'a,b,label\n"1,234.5",0.5,"1,000"\n"2,000",-3,7\n',
        "a;b;label\n1.234,5;0,5;1.000\n2.000;-3;7\n",
        "a;b;label\n1\xa0234,5;0,5;1\xa0000\n2\xa0000;-3;7\n",
        "a\tb\tlabel\n1'234.5\t0.5\t1'000\n2'000\t-3\t7\n",
    ],
)
def test_marks_between_thousands(feature_store, text):
    train = imported(feature_store, {"x.csv": text})
    assert train.features[:].tolist() == [[1234.5, 0.5], [2000, -3]]
    assert train.column("labels").tolist() == [1000, 7]


@pytest.mark.parametrize(("mark", "decimals"), [(",", "comma point"), (".", "point comma")])
def test_a_flag_says_which_mark_is_the_decimal_one(feature_store, mark, decimals):
    Path("x.csv").write_text(f"a;b;label\n1{mark}250;2;x\n3;4{mark}500;y\n")
    assert "--decimal comma" in feature_store.error("import", "s", "--features", "x.csv")
    for decimal, scale in zip(decimals.split(), (1, 1000), strict=True):
        train = imported(feature_store, {}, "--decimal", decimal, "--replace")
        assert train.features[:].tolist() == [[1.25 * scale, 2], [3, 4.5 * scale]]


def test_an_index_with_no_header_is_neither_a_feature_nor_the_labels(feature_store):
    files = {"x.csv": each_line(FEATURES * 3, lambda i, line: f"{i},{line}\n,,,")}
    files["y.txt"] = "".join(f"{i},{i % 5}\n" for i in range(12))
    train = imported(feature_store, files, "--labels", "y.txt")
    assert train.features[:].tolist() == X * 3
    assert train.column("labels").tolist() == [i % 5 for i in range(12)]


def test_classes_that_differ_only_in_case_are_kept_with_a_warning(feature_store):
    Path("x.csv").write_text(CLEAN.replace("emu", "Cat"))
    result = feature_store("import", "s", "--features", "x.csv")
    assert "'Cat' and 'cat' are two classes" in result.stderr
    assert open_store("s")["train"].column("labels").tolist() == ["cat", "dog", "cat", "Cat"]


def test_mistyped_names(feature_store):
    Path("x.csv").write_text(CLEAN)
    command = "import", "s", "--features", "x.csv", "--labels"
    assert "Did you mean 'label'?" in feature_store.error(*command, "lable")
    assert "labels.npy does not exist" in feature_store.error(*command, "labels.npy")


@pytest.mark.parametrize(
    "row",
    [
        lambda x, y: f'{y},"{x}"',
        lambda x, y: f"{y}\t{x}",
        lambda x, y: f'{y},"{np.array2string(np.array(x), 12)}"',
        lambda x, y: f'{y},"tensor([{x}], dtype=torch.float16)"',
    ],
)
def test_a_vector_in_each_cell(feature_store, row):
    rows = "".join(row(x, y) + "\n" for x, y in zip(X * 20, LABELS * 20, strict=True))
    header = "label\tvec\n" if "\t" in rows else "label,vec\n"
    train = imported(feature_store, {"x.csv": header + rows})
    assert (train.features[:].tolist(), train.column("labels").tolist()) == (X * 20, LABELS * 20)


def test_a_vector_on_each_line(feature_store):
    files = {"x.csv": "".join(f"{x}\n" for x in X), "y.txt": "1\n2\n1\n3\n"}
    assert imported(feature_store, files, "--labels=y.txt").features[:].tolist() == X


@pytest.mark.parametrize(
    ("first", "last"),
    [("0.5,0.1,target", "cat"), ("0.1,0.5,class", "cat"), ("0,1,target", "target")],
)
def test_a_first_row_whose_class_is_a_columns_name_is_not_dropped(feature_store, first, last):
    Path("x.csv").write_text(f"{first}\n" + "0.25,2,dog\n" * 99 + f"1,1,{last}\n")
    assert "--no-header" in feature_store.error("import", "s", "--features=x.csv", "--labels=-1")
    assert len(imported(feature_store, {}, "--labels=-1", "--no-header")) == 101
    assert len(imported(feature_store, {}, "--labels=-1", "--header", "--replace")) == 100


def test_the_lines_skipped_and_the_columns_taken_are_told(feature_store):
    for name in ("x1.csv", "x2.csv"):
        Path(name).write_text("Garden objects\n\n" + SAVED["pandas index"])
    told = feature_store("import", "s", "--features=x*.csv").stderr
    assert "x1.csv and 1 more: skipped as a title or comment: line 1; line 3 is the header" in told
    assert "The features are these columns of x1.csv ... x2.csv: a, b, c." in told


def test_a_first_row_that_pandas_may_have_written_as_a_header(feature_store):
    Path("x.csv").write_text("0,1\n0.5,2\n1.5,3\n")
    Path("y.csv").write_text("0\n7\n8\n")
    assert (
        "pass --header" in feature_store("import", "s", "--features=x.csv", "--labels=y.csv").stderr
    )


def test_a_word_among_pandas_numbers_makes_a_header(feature_store):
    train = imported(feature_store, {"x.csv": "0,1,y\n5,6,1\n7,8,0\n"}, "--labels=-1")
    assert train.column("labels").tolist() == [1, 0]


def test_brackets_in_a_label_are_no_vector(feature_store):
    train = imported(feature_store, {"x.csv": BODY.replace("\n", " [1]\n")}, "--labels=-1")
    assert train.column("labels").tolist() == [f"{label} [1]" for label in LABELS]


def test_a_wide_table_of_many_blocks(feature_store, monkeypatch):
    monkeypatch.setattr("stream.importers.cells.CHUNK_CHARACTERS", 2000)
    x = np.random.default_rng(0).normal(size=(90, 40)).astype("f")
    text = "".join(f"{','.join(map(str, row))},{n % 7}\n" for n, row in enumerate(x))
    train = imported(feature_store, {"x.csv": text}, "--labels=-1", "--shard-rows=32")
    np.testing.assert_array_equal(train.features, x)
    assert train.column("labels").tolist() == [n % 7 for n in range(90)]
    Path("x.csv").write_text(text + "\n" + "0," * 39 + "inf,1\n")
    message = feature_store.error("import", "t", "--features=x.csv", "--labels=-1")
    assert "row 90 (line 92): column 39 is infinity" in message


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("chunk", [1, 30, 10**6])
def test_odd_rows_read_alike_in_chunks_of_any_size(feature_store, monkeypatch, separator, chunk):
    monkeypatch.setattr("stream.importers.cells.CHUNK_CHARACTERS", chunk)
    rows = [
        ("-7.25|8|cat", -7.25, "cat"),
        ('+2|8|"a, b;c"', 2, "a, b;c"),
        ('"4"|8|"a\nb"\n||', 4, "a\nb"),
        (' "5"|8| "a ""b"""', 5, 'a "b"'),
        ('1e-3|8|5"', 0.001, '5"'),
        (".5|8|NA||", 0.5, "NA"),
        ('"1 234"|8|é\\', 1234, "é\\"),
    ]
    text = "\n".join(["a|b|label", *(row[0] for row in rows)]).replace("|", separator)
    train = imported(feature_store, {"x.csv": text})
    np.testing.assert_array_equal(train.features, np.float32([[row[1], 8] for row in rows]))
    assert train.column("labels").tolist() == [row[2] for row in rows]


def test_text_in_another_encoding(feature_store):
    Path("x.csv").write_text(CLEAN.replace("emu", "bœuf"), "cp1252")
    command = "import", "s", "--features=x.csv"
    assert "line 5: this is not UTF-8" in (said := feature_store.error(*command))
    assert "--encoding cp1252" in said
    assert "Unknown encoding 'hex'" in feature_store.error(*command, "--encoding=hex")
    assert imported(feature_store, {}, "--encoding=cp1252").column("labels")[3] == "bœuf"
    Path("y.txt").write_text("é\nb\né\nb\n", "utf-8-sig")  # Its mark outranks the option.
    import_split("t", "x.csv", "y.txt", encoding="cp1252")
    assert open_store("t")["train"].column("labels")[0] == "é"
    assert "this is not UTF-8" in feature_store.error(*command, "--replace")


def save_workbook(name, **sheets):
    book = openpyxl.Workbook()  # Its first sheet stays empty.
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)


def test_a_workbook(feature_store):
    labels = ["NA", "007", "red, fox", 'a\t"b"\nc']
    rows = [[datetime(1970, 1, 2 + n), *X[n], labels[n]] for n in range(4)]
    header = ["date", "a", "b", "c", "label"]
    save_workbook("x.xlsx", notes=[["Read me"]], rows=[["Garden"], [], header, *rows])
    train = imported(feature_store, {}, features="x.xlsx")
    assert (train.features[:].tolist(), train.column("labels").tolist()) == (X, labels)
    assert train.column("times").tolist() == [86_400 * day for day in (1, 2, 3, 4)]
    save_workbook("y.xlsx", rows=[["a, b"], ["c, d"], ["a, b"], ["e, f"]])
    train = imported(feature_store, {}, "--labels=y.xlsx", "--replace", features="x.xlsx")
    assert train.column("labels").tolist() == ["a, b", "c, d", "a, b", "e, f"]


def test_faults_in_a_workbook(feature_store):
    rows, command = [["a", "b", "label"], [1, 2, "x"]], ("import", "s", "--features=x.xlsx")
    save_workbook("x.xlsx", rows=[*rows, [], [3, "#DIV/0!", "y"], [3, 4, "y"]])
    assert "x.xlsx, row 1 (line 4): '' in column b" in feature_store.error(*command)
    save_workbook("x.xlsx", train=rows, test=rows)
    assert "several sheets (train, test)" in feature_store.error(*command)
    Path("x.xlsx").write_bytes(Path("x.xlsx").read_bytes()[:-30])
    assert "x.xlsx cannot be read" in feature_store.error(*command)


def test_a_lone_column_with_decimal_commas(feature_store):
    files = {"x.csv": CLEAN.replace(",", ";").replace(".", ","), "n.txt": "1,5\n2,5\n1,25\n3,0\n"}
    train = imported(feature_store, files, "--norms=n.txt", "--decimal=comma")
    assert train.column("norms").tolist() == [1.5, 2.5, 1.25, 3]


def test_the_libraries_for_tables_are_not_imported_with_a_replay():
    program = "import sys, evaluators.cli, evaluators.checked; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "stream.importers.cells" in loaded
    assert not {"pandas", "pyarrow", "openpyxl"} & set(loaded)
