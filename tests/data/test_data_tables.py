"""Labels in a table beside a flat folder."""

import pytest

from fastbin.data import open_dataset
from fastbin.errors import FastbinError
from tests.data.image_sets import class_files, labelled_reds, marked, tarred, write

LABELS = {"001": "cat", "002": "dog", "003": "cat", "004": "red fox"}
EXPECTED = sorted((label, int(stem)) for stem, label in LABELS.items())


def images(folder, blue=0):
    return {f"{folder}{stem}.png": marked(int(stem), blue=blue) for stem in LABELS}


def table(line="{stem}.png,{label}\n", top="file,label\n", labels=LABELS):
    rows = (line.format(stem=stem, label=label, n=int(stem), row=int(stem) - 1) for stem, label in labels.items())
    return (top + "".join(rows)).encode()


def whole(root):
    dataset = open_dataset(root, default_held_out=0)
    return labelled_reds(dataset, dataset.train)


TABLES = {
    "plain": table(),
    "no header": table(top=""),
    "from a spreadsheet": table("{stem};{label};;\r\n;;;\r\n", "\ufeffPets, 2024;;;\r\n\r\nImage;Label;;\r\n"),
    "tabs, label first": table("{label}\t{stem}.PNG\n", "species\tid\n"),
    "leading zeros lost": table("{n},{label}\n", "id,breed\n"),
    "pandas' index": table("{row},{n},{label}\n", ",id,animal\n"),
    "paths and quotes": table('"C:\\data\\images\\{stem}.jpg", "{label} ",x\n', "sep=,\npath, class, note\n"),
    "spellings": table().replace(b"3.png,cat", b"3.png,Cat"),
    "a total below": table() + b"\nTotal,4\n",
    "one-hot": b"filename, cat, dog, red fox\n001.png,1,0,0\n002.png,0,1,0\n003.png,1,0,0\n004.png,0,0,1\n",
}


@pytest.mark.parametrize("form", TABLES)
def test_tables_as_people_save_them(tmp_path, form):
    assert whole(write(tmp_path, images("images/") | {"labels.csv": TABLES[form]})) == EXPECTED


GUESSES = table("{stem}.png,dog\n")
LAYOUTS = {
    "inside": images("") | {"labels.csv": table(), "sizes.csv": table("{stem},16,16\n", "file,width,height\n")},
    "Kaggle": images("train/") | images("test/", 1) | {"trainLabels.csv": table(), "sampleSubmission.csv": GUESSES},
    "one table": images("train/") | images("test/", 1) | {"labels.csv": table()},
    "named folders": images("train_images/") | images("test_images/", 1) | {"train.csv": table()},
    "a tar": {"train.tar": tarred(images("")), "train.csv": table()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_unlabelled_test_images(tmp_path, layout):
    dataset = open_dataset(write(tmp_path, LAYOUTS[layout]), default_held_out=0)
    assert (labelled_reds(dataset, dataset.train), dataset.val) == (EXPECTED, None)


def test_a_number_is_one_class_however_it_is_written(tmp_path):
    write(tmp_path, images("") | {"labels.csv": b"id;label\n1;7\n2;7.0\n3;7,0\n4;1.2E+01\n"})
    assert whole(tmp_path) == [("12", 4), ("7", 1), ("7", 2), ("7", 3)]


def test_the_image_folder_itself_finds_the_table_beside_it(tmp_path):
    write(tmp_path, images("train/") | {"train.csv": table(), "test.csv": GUESSES})
    assert whole(tmp_path / "train") == EXPECTED


@pytest.mark.parametrize("folder", ["images/", "train/"])
@pytest.mark.parametrize(
    "tables",
    [
        {"labels.csv": b"file,split,label\n1,train,cat\n2,Train,dog\n3,val,cat\n4,train,red fox\n"},
        {"train.csv": table(), "val.csv": table(labels={"003": "cat"})},
        {"labels.csv": table(), "val.txt": b"003.png\n"},
    ],
)
def test_tables_may_divide_one_folder(tmp_path, folder, tables):
    dataset = open_dataset(write(tmp_path, images(folder) | tables))
    assert labelled_reds(dataset, dataset.val) == [("cat", 3)]
    assert labelled_reds(dataset, dataset.train) == [("cat", 1), ("dog", 2), ("red fox", 4)]


def test_each_split_folder_may_hold_a_table_of_its_own(tmp_path, monkeypatch):
    files = images("train/") | images("valid/", 1) | {"train/_classes.csv": table(), "valid/_classes.csv": GUESSES}
    monkeypatch.chdir(write(tmp_path, files) / "train")
    dataset = open_dataset("..")
    assert (labelled_reds(dataset, dataset.train), dataset.val.labels.tolist()) == (EXPECTED, [1] * 4)


def test_imagenets_flat_validation_folder(tmp_path):
    solution = b"ImageId,PredictionString\nval_2,n01 1 2 3 4 n01 5 6 7 8 \nval_1,n02 1 2 3 4 \n"
    files = class_files("train/", {"n01": 10, "n02": 20}, 1) | {f"val/val_{n}.JPEG": marked(n) for n in (1, 2)}
    root = write(tmp_path / "ILSVRC/Data/CLS-LOC", files)
    write(tmp_path, {"LOC_val_solution.csv": solution})
    dataset = open_dataset(root)
    assert labelled_reds(dataset, dataset.val) == whole(root / "val") == [("n01", 2), ("n02", 1)]


def test_class_folders_win_over_a_table(tmp_path):
    write(tmp_path, class_files("", {"a": 1, "b": 2}, 1) | {"labels.csv": b"file,label\na/000.png,x\nb/000.png,y\n"})
    assert whole(tmp_path) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table() + b"001.png,dog\n", "Line 6 .* in line 2 'cat'"),
        (table().replace(b"dog", b""), "002.png has no label in line 3"),
        (table().replace(b"002.png,dog\n", b""), "002.png has no label"),
        (table().replace(b"dog", b"caf\xe9"), "Line 3 .* not UTF-8"),
        (table().replace(b"dog", b"dog, large"), "Line 3 .* more cells than the header"),
        (table("{stem},{n}\n").replace(b",2", b",see note"), "Line 3 .* no class number"),
        (table().replace(b"dog", b"#REF!"), "002.png has no label"),
        (table("{stem},2024-01-0{n}\n", "file,taken\n"), "Head it `label`"),
        (table("{stem},0.{n}\n"), "measurement"),
        (table("{stem},{label},old\n", "file,a,b\n"), "Head it `label`"),
        (TABLES["one-hot"].replace(b"0,1,0", b"1,1,0"), "both 'cat' and 'dog'"),
        (table().decode().encode("utf-16"), "UTF-8"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, content, message):
    write(tmp_path, images("images/") | {"labels.csv": content})
    with pytest.raises(FastbinError, match=message):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, need_labels=False).train) == 4


def numbered_rows(root, header, encoding="utf-8"):
    """Row numbers beside file names that are numbers too. Odd files are cats."""
    rows = "".join(f"{row};{11 - row};{'dog' if row % 2 else 'cat'}\n" for row in range(12))
    images = {f"images/{number}.png": marked(number % 2, number) for number in range(12)}
    return write(root, images | {"labels.csv": f"{header}\n{rows}".encode(encoding)})


@pytest.mark.parametrize("header", ["id;filename;label", "Nr;Foto;Art", ";id;label", ""])
def test_row_numbers_are_not_taken_for_file_names(tmp_path, header):
    dataset = open_dataset(numbered_rows(tmp_path, header), default_held_out=0)
    assert labelled_reds(dataset, dataset.train) == [("cat", 1)] * 6 + [("dog", 0)] * 6


@pytest.mark.parametrize(("encoding", "cause"), [("utf-8", "could name the images"), ("utf-16", "UTF-16")])
def test_a_table_that_leaves_the_images_open_is_refused(tmp_path, encoding, cause):
    with pytest.raises(FastbinError, match=cause):
        open_dataset(numbered_rows(tmp_path, "id;Foto;Art", encoding))
