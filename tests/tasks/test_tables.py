"""Tables as people and spreadsheets save them."""

import functools

import pytest

from graphrt import GraphrtError
from graphrt.tasks.data.columns import labelled_pictures, labelled_texts, text_pairs
from graphrt.tasks.data.dictionary import Transcripts, kept_classes, read_dictionary, reordered
from graphrt.tasks.data.labels import Labels, quantity, several
from graphrt.tasks.data.tables import read_spaced, read_tabbed, read_table

TEXTS = functools.partial(labelled_texts, texts=[], label=None)
PAIRS = functools.partial(text_pairs, texts=[])
PICTURES = functools.partial(labelled_pictures, path=None, label=None, lines=False)
ROWS = [['"Good", très; bon', "yes"], ["No", "1"]]


@pytest.fixture
def file(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def cells(path, find=TEXTS):
    return [row.cells for row in read_table(path, find)[1]]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"""Good"", très; bon",yes\nNo,1',
        '\ufeffLabel;Text;\r\nyes;"""Good"", très; bon";\r\n;;\r\n1;No;\r\n\r\n',
        'sep=,\rText, exported today\r\r,id, Review ,Sentiment\r0,7, """Good"", très; bon", yes \r1,8,No,1\r',
        'text\tlabel\n"Good", très; bon\tyes\ntext\tlabel\nNo\t1\n',
        'text\tlabel\n"""Good"", très; bon"\tyes\nNo\t1\n',
        'opinion|label\n"""Good"", très; bon"|yes\nNo|1\n',
        '{"label": "yes", "text": "\\"Good\\", très; bon"}\n\n{"text": "No", "label": 1, "more": []}\n',
    ],
)
def test_every_form_gives_the_same_rows(file, content):
    assert cells(file(content)) == ROWS


def test_a_stray_quote_in_a_tsv_swallows_no_row(file):
    assert cells(file('label\ttext\na\t"one\nb\ttwo"\n')) == [['"one', "a"], ['two"', "b"]]


@pytest.mark.parametrize(
    ("content", "find", "row"),
    [
        ("hypothesis,premise,label\nb,a,c", TEXTS, ["a", "b", "c"]),
        ("a,b,c\n1,2,3", functools.partial(labelled_texts, texts=["C"], label="a"), ["3", "1"]),
        ("id,answer,question\n1,b,a", PAIRS, ["a", "b"]),
        ("English;German\none;eins", PAIRS, ["one", "eins"]),
        ("cat,a.JPG", PICTURES, ["a.JPG", "cat"]),
        ("breed,filename\ncat,a.jpg", PICTURES, ["a.jpg", "cat"]),
    ],
)
def test_columns_are_found(file, content, find, row):
    assert cells(file(content), find) == [row]


@pytest.mark.parametrize(
    ("content", "find", "message"),
    [
        ('text,label\n"two\nlines",a\nwell, no,b', TEXTS, "line 4 has 3 cells, but line 1 has 2"),
        ("text,label\na,b\nc,", TEXTS, "line 3 has nothing as its 'label'"),
        ('text,label\n"open,a\nb,c', TEXTS, "line 2 cannot be read"),
        ("text,label\na,b\nété,c".encode("cp1252"), TEXTS, "line 3 is not UTF-8"),
        ("text,label".encode("utf-16"), TEXTS, "line 1 is not UTF-8"),
        ("Fine.,good\nBad.,bad", TEXTS, "line 1: It is not clear which column holds the texts"),
        ("text,text,label\nx,y,z", TEXTS, "2 columns are named 'text'"),
        ('{"text": "a", "label": "b"}\n{"text": "a",', TEXTS, "line 2 is not JSON"),
        ('{"text": "a", "label": ["b"]}', TEXTS, "must be one text or number"),
        ("text1,text2,label\nx,z,0", PAIRS, "takes every pair as a match"),
        ("text,label\nx,z", PAIRS, "needs two texts"),
        ("Satz,Urteil\nGut,ja\nText,nein\nNie,nein", TEXTS, "line 1: It is not clear"),
        ("a.jpg,\nb.jpg,cat", PICTURES, "line 1 has nothing as its 'column 2'"),
        ("\n", TEXTS, "is empty"),
    ],
)
def test_a_bad_table_is_named_with_its_line(file, content, find, message):
    with pytest.raises(GraphrtError, match=message):
        cells(file(content), find)


def test_a_label_file_keeps_quotes_and_commas(file):
    with pytest.warns(UserWarning, match="line 1: the quotes"):
        rows = list(read_tabbed(file('\ufeffa b.png\t"1,5"\r\n\r\nc.png\t"5"" disk"\r\n"d.png"\t"e"')))
    assert [row.cells for row in rows] == [["a b.png", '"1,5"'], ["c.png", '5" disk'], ["d.png", "e"]]
    with pytest.raises(GraphrtError, match="line 2 has no tab"):
        list(read_tabbed(file("a.png\t1\nb.png 2")))


def labels(*names):
    found = Labels()
    for line, name in enumerate(names, 1):
        found.add(name, f"line {line}")
    return found


def test_labels_are_numbered_in_order():
    assert labels("10", "9", "10").classes() == ["9", "10"]
    assert labels("é", "b", "e\u0301").numbered(["b", "é"]).tolist() == [1, 0, 1]
    labels("a", "A", "01", "1").refuse_near_twins()
    for twins in (("Good", "good"), ("1", "1.0"), ("no", "ｎｏ.")):
        with pytest.raises(GraphrtError, match=f"line 2 has the label '{twins[1]}', and line 1"):
            labels(*twins).refuse_near_twins()
    with pytest.raises(GraphrtError, match="line 2 has the label '1,5', but regression"):
        quantity("1,5", "line 2")


def test_a_dictionary_follows_pp_ocr(file):
    assert read_dictionary(file("\ufeffa\r\n \r\né\r\n\r\n")) == ["a", " ", "é"]
    for content in ("a\n\nb", "a\nb \n", "a\n\u2028"):
        with pytest.raises(GraphrtError, match="line 2 holds"):
            read_dictionary(file(content))
    assert kept_classes(["", "c", "x", " "], ["", "a", "b", "c", " "], 5) == [0, 3, None, 4]
    texts = Transcripts(["", "a", "é", " "], columns=4)
    texts.add("a e\u0301", "line 1")
    texts.add("a", "line 2")
    assert texts.padded().tolist() == [[1, 3, 2], [1, 0, 0]]
    for text, message in (("ab", r"line 3 has the character 'b' \(U\+0062\)"), ("aaa", "needs 5 columns")):
        with pytest.raises(GraphrtError, match=message):
            texts.add(text, "line 3")


def test_joined_tables_and_long_cells_are_read(file):
    long = "a long, long contract." * 7000
    joined = f'\ufefftext,label\r\n"{long}",pos\r\n\ufefftext,label\r\nbad,neg\r\n\ufeffLabel,Text\r\npos,fine\r\n'
    assert cells(file(joined), TEXTS) == [[long, "pos"], ["bad", "neg"], ["fine", "pos"]]


def test_a_table_of_boxes_has_no_label_for_a_picture(file):
    with pytest.raises(GraphrtError, match="line 1: The column 'xmin' shows that this is a table of boxes"):
        cells(file("filename,class,xmin,ymin,xmax,ymax\na.png,cat,0,0,3,3"), PICTURES)


def test_a_list_of_paddleclas_has_spaces(file):
    assert [row.cells for row in read_spaced(file("\na b.jpg 0\r\nc.png  12"))] == [["a b.jpg", "0"], ["c.png", "12"]]
    assert read_spaced(file("a.jpg,class 1")) is None
    with pytest.raises(GraphrtError, match="line 2 holds 'c.png'"):
        list(read_spaced(file("a.jpg 0\nc.png")))


def test_several_labels_come_as_a_list_or_with_semicolons(file):
    rows = read_table(file('{"text": "x", "labels": ["b;c", "a"]}\n{"text": "y", "labels": []}'), TEXTS, True)[1]
    assert [several(row.cells[1], "") for row in rows] == [("a", "b;c"), ()]
    assert several("b; a;", "") == several("['a', 'b']", "") == ("a", "b")
    with pytest.raises(GraphrtError, match="a 0 or 1 for each class"):
        several("[0, 1, 1]", "line 1")


@pytest.mark.parametrize(
    ("typed", "seen"),
    [
        ("ab (c) 12", "ab (c) 12"),
        ("אבג 12.5 (ד)", "(ד) 12.5 גבא"),
        ("אב cd ef גדה", "הדג cd ef בא"),
        ("see אב now", "see בא now"),
    ],
)
def test_right_to_left_text_is_turned_round_and_back(typed, seen):
    assert (reordered(typed), reordered(seen)) == (seen, typed)
