"""A typed file gives the same split as a clean one, or a message with the cause."""

import data_forms as forms
import pytest
from data_forms import assert_loads, cache  # noqa: F401

from mate_plugin.reference.data import DataError, load_split

CLASS_LIST = "splits/bertinetto/val.txt"


def edit(file, change):
    file.write_bytes(change(file.read_bytes()))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b",", b";"),
        lambda text: text.replace(b",", b"\t"),
        lambda text: text.replace(b",", b" , "),
        lambda text: text.replace(b"filename,label", b'"FileName","LABEL"'),
        lambda text: text.replace(b".png", b".PNG"),
        lambda text: text.replace(b"\n", b"\n\n,\n"),
        lambda text: text.replace(b"\n", b",\n"),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: b"Animals; second draft\n\n" + text,
        lambda text: b"\n".join(b",".join(line.split(b",")[::-1]) for line in text.split()),
    ],
)
def test_csv_spellings(tmp_path, change):
    edit(forms.write_csv(tmp_path) / "val.csv", change)
    assert_loads(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"filename,label\n", b"", "has no header"),
        (b"dog1.png,dog", b"dog1.png,d\xf6g", "is not UTF-8"),
        (b"dog1.png,dog", b"dog1.png", "line 3: 'dog1.png' does not give"),
        (b"dog1.png,dog", b"dog1.png,dog,small", "line 3: .* does not give"),
        (b"dog1.png,dog", b"dog9.png,dog", "line 3: 'dog9.png' is not in"),
        (b"dog1.png,dog", b"dog0.png,dog", "line 3: 'dog0.png' is already listed .*line 2"),
        (b"dog1.png,dog", b"dog1.png,Dog", "line 3: labels 'Dog' and 'dog' differ only in"),
        (b"dog1.png,dog", b"dog1.png,dog.", "line 3: labels 'dog.' and 'dog' differ only in"),
        (b"dog1.png,dog", b"dog1.png,dog\0", "line 3: label .* holds a control character"),
    ],
)
def test_csv_mistakes(tmp_path, old, new, message):
    edit(forms.write_csv(tmp_path) / "val.csv", lambda text: text.replace(old, new))
    with pytest.raises(DataError, match=rf"val\.csv,? {message}"):
        load_split(tmp_path, "val")


def test_an_accent_may_be_composed_or_not(tmp_path):
    rows = "filename,label\neel0.png,\u00e9meu\neel1.png,e\u0301meu"
    (forms.write_csv(tmp_path) / "val.csv").write_bytes(rows.encode())
    assert load_split(tmp_path, "val").classes == ("\u00e9meu",)


def test_a_class_in_two_tables_is_named(tmp_path):
    edit(forms.write_csv(tmp_path) / "val.csv", lambda text: text.replace(b",dog", b",ant"))
    with pytest.raises(DataError, match=r"'ant' is in both .*train\.csv and .*val\.csv"):
        load_split(tmp_path, "test")


def test_class_list_spellings(tmp_path):
    (forms.write_class_lists(tmp_path) / CLASS_LIST).write_bytes(b"\xef\xbb\xbfDOG \r\n\r\n\teel")
    assert_loads(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My classes\ndog\neel", r"val\.txt, line 1: 'My classes' is not in"),
        ("dog\nAnt", "'ant' is in both train and val"),
        ("\n", "no classes for 'val'"),
    ],
)
def test_class_list_mistakes(tmp_path, text, message):
    (forms.write_class_lists(tmp_path) / CLASS_LIST).write_text(text)
    with pytest.raises(DataError, match=message):
        load_split(tmp_path, "val")
