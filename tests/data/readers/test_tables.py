"""Tables as people and tools write them: choosing columns, resolving paths and parsing labels."""

import json
import random
import shutil

import pandas as pd
import pytest
from helpers import contents, load, put_images, put_text, read_list

from imtrain.system.errors import UserError

CLASSES = ["boot", "coat", "shirt"]


@pytest.fixture
def copy(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


ROWS = [("red/0.jpg", "10"), ("red/a b, é.jpg", "2"), ("blue/1.jpg", "10")]


def table(line, head="", end="\n"):
    return head + "".join(
        line.format(path, label, win=path.replace("/", "\\"), id=path[:-4]) + end for path, label in ROWS
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (table('"{}",{}'), "utf-8"),
        (table('"{}",{}', "image,label\r\n", "\r\n"), "utf-8-sig"),
        (table("{win};{1},0", "sep=;\r\nMy labels;\r\n;\r\nFile;Class\r\n", "\r\n") + ";\r\n", "cp1252"),
        (table("{}\t{}", "Path\tKind\r\n", "\r\n"), "utf-16"),
        (table("./{}   {}", "# a comment\n\n", "\r"), "utf-8"),
        (table(' {1}.0 , "{0}"', "label, file\n"), "utf-8"),
        (table('7,"{id}",{1},x', ",id,Label,note\n"), "utf-8"),
        (table('"{}",{}.000e+00'), "utf-8"),
        (table('"{}",{},x', "Images\nfile,label,note\n-,-,-\n"), "utf-8"),
        (table('"{}",{}').upper() * 2, "utf-8"),
    ],
)
def test_lists_as_people_save_them(copy, text, encoding):
    (copy / "train/red/1.jpg").rename(copy / "train/red/a b, é.jpg")
    (copy / "list").write_bytes(text.encode(encoding))
    split = read_list(copy / "list", copy / "train")
    assert contents(split) == dict(ROWS) and split.classes == ["2", "10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("red/0.jpg,a\nred/1.jpg,\n", "line 2.*no label"),
        ("red/0.jpg,a\nred/0.jpg,b\n", "line 2.*both"),
        ("red/0.jpg,a,b\n", "2 .*3 .*--label_column"),
        ("red/0.jpg,cat\nred/1.jpg,Cat\n", "both 'Cat' and 'cat'"),
        ("red/0.jpg;1\nred/1.jpg;1.000\n", "line 2.*ambiguous"),
        ("All my labels\nred/0.jpg hot dog\nred/1.jpg bun\n", "title or a header"),
        ("red/0.jpg,#REF!\n", "line 1.*#REF!"),
        ("0.jpg,a\n", "blue/0.jpg or green/0.jpg.*--train_dir"),
        ("pink/0.jpg,a\n", "--data_dir"),
        ("red/0.jpg,a\nTotal,1\n", "line 2.*Total"),
        ("red/0.jpg,a\n" + "".join(f"gone{n}.jpg,a\n" for n in range(6)), "6 images.*line 2"),
    ],
)
def test_a_list_that_is_wrong_or_ambiguous_is_rejected(data, tmp_path, text, message):
    (tmp_path / "list").write_text(text)
    with pytest.raises(UserError, match=message):
        read_list(tmp_path / "list", data / "train")


def test_utf_8_is_never_taken_for_another_encoding(data, tmp_path):
    (tmp_path / "list").write_bytes("red/0.jpg,痉赣儡樊\nred/1.jpg,dog\n".encode())
    assert read_list(tmp_path / "list", data / "train").classes == ["dog", "痉赣儡樊"]


@pytest.fixture
def numbered(tmp_path):
    """A data frame whose ids are file numbers, in a different order from its index."""
    put_images(tmp_path, *(f"{n}.png" for n in range(12)))
    frame = pd.DataFrame({"id": range(12), "kind": CLASSES * 4}).sort_values("kind").reset_index(drop=True)
    return frame, {f"{n}.png": CLASSES[n % 3] for n in range(12)}


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.csv", lambda frame, file: frame.to_csv(file)),
        ("t.csv", lambda frame, file: frame.to_csv(file, sep=";", index_label="Unnamed: 0")),
        ("t.csv", lambda frame, file: frame.to_csv(file, index_label=False)),
        ("t.csv", lambda frame, file: frame.rename(columns={"id": "photo no"}).to_csv(file)),
        ("t.csv", lambda frame, file: frame.set_index("id").rename_axis(None).to_csv(file)),
        ("t.csv", lambda frame, file: frame.astype({"id": float}).to_csv(file, index=False, header=False)),
        ("t.csv", lambda frame, file: pd.get_dummies(frame, prefix="", prefix_sep="").to_csv(file)),
        (
            "t.tsv",
            lambda frame, file: pd.get_dummies(frame, dtype=float, prefix="", prefix_sep="").to_csv(file, sep="\t"),
        ),
        ("t.jsonl", lambda frame, file: frame.to_json(file, orient="records", lines=True)),
        ("t.json", lambda frame, file: frame.to_json(file, orient="records")),
        ("t.parquet", lambda frame, file: frame.sample(frac=1, random_state=0).to_parquet(file)),
    ],
)
def test_what_pandas_writes(numbered, tmp_path, name, write):
    frame, wanted = numbered
    write(frame, tmp_path / name)
    assert contents(read_list(tmp_path / name, tmp_path)) == wanted


def test_the_header_decides_between_two_possible_separators(numbered, tmp_path):
    rows = [f"{n};{n % 3},0" for n in range(12)]
    with pytest.raises(UserError, match="',' or by ';'"):
        read_list(put_text(tmp_path / "t.csv", *rows), tmp_path)
    split = read_list(put_text(tmp_path / "t.csv", "Labels, 2nd try", "", "id;label", *rows), tmp_path)
    assert contents(split) == {f"{n}.png": str(n % 3) for n in range(12)}


def test_two_columns_of_numbers_that_both_match_files_need_a_flag(numbered, tmp_path):
    file = put_text(tmp_path / "t.csv", *(f"{n},{n % 3}" for n in range(12)))
    with pytest.raises(UserError, match="--image_column"):
        read_list(file, tmp_path)
    assert contents(read_list(file, tmp_path, image_column="1")) == {f"{n}.png": str(n % 3) for n in range(12)}


def test_a_first_row_without_a_label_is_not_skipped_as_a_title(numbered, tmp_path):
    with pytest.raises(UserError, match="line 2.*no label"):
        read_list(put_text(tmp_path / "t.csv", "id,label", "0,", "1,a", "2,b"), tmp_path)


def test_any_order_of_columns_and_any_separator(numbered, tmp_path):
    rng, (frame, wanted) = random.Random(0), numbered
    frame = frame.rename(columns={"id": "image_id", "kind": "label"}).assign(age=range(11, -1, -1), ward=[0, 1] * 6)
    for _ in range(30):
        shuffled = frame[rng.sample(list(frame), 4)].sample(frac=1, random_state=rng.randrange(99))
        shuffled.to_csv(tmp_path / "t.csv", sep=rng.choice(",;\t| "), index=rng.random() < 0.5)
        split = read_list(tmp_path / "t.csv", tmp_path)
        assert contents(split) == wanted and split.notes == ("Columns of t.csv: images: image_id; labels: label",)


@pytest.mark.parametrize(
    ("header", "row", "flag", "flags"),
    [
        ("a,b,label", "{n},{m},{kind}", "--image_column", {"image_column": "a"}),
        ("", "{n}.png,{m}.png,{kind}", "--image_column", {"image_column": "1", "label_column": ["3"]}),
        ("image,dx,age", "{n},{kind},{m}", "--label_column", {"label_column": ["DX"]}),
        ("image,class,category", "{n},{kind},{odd}", "--label_column", {"label_column": ["class"]}),
        ("image,class_name,class_id", "{n},{kind},{label}", "--label_column", {"label_column": ["class_name"]}),
        ("", "{n}.png {kind} {odd}", "--label_column", {"label_column": ["2"]}),
        ("", "{n}.png {kind} w{odd}", "--label_column", {"label_column": ["2"]}),
    ],
)
def test_ambiguous_columns_are_rejected_until_the_suggested_flag_is_passed(
    numbered, tmp_path, header, row, flag, flags
):
    file = put_text(
        tmp_path / "t",
        header,
        *(row.format(n=n, m=11 - n, odd=n % 2, label=n % 3, kind=CLASSES[n % 3]) for n in range(12)),
    )
    with pytest.raises(UserError, match=flag):
        read_list(file, tmp_path)
    assert contents(read_list(file, tmp_path, **flags)) == numbered[1]


@pytest.mark.parametrize(
    ("header", "words", "flags", "sizes"),
    [
        ("data set", ["Train", "train", "valid", "test"], [], [6, 3, 3]),
        ("usage", ["Training", "Training", "Training", "PrivateTest"], [], [9, 3]),
        ("is_valid", ["False", "False", "False", "True"], [], [9, 3]),
        ("is_training", ["1", "1", "1", "0"], [], [9, 3]),
        ("train", ["True", "True", "True", "False"], [], [9, 3]),
        ("test", ["0", "0", "0", "1"], [], [9, 3]),
        ("official", ["trainval", "trainval", "trainval", "test"], [], [9, 3]),
        ("aside", ["0", "0", "0", "1"], ["--split_column", "aside"], [9, 3]),
    ],
)
def test_a_column_of_splits_is_followed(numbered, tmp_path, header, words, flags, sizes):
    file = put_text(
        tmp_path / "all.csv", f"id,kind,{header}", *(f"{n},{CLASSES[n % 3]},{words[n // 3]}" for n in range(12))
    )
    found = load("--data_dir", tmp_path, "--train_list", file, *flags)
    assert list(map(len, found.splits.values())) == sizes and not found.has_holdout
    assert sorted(contents(found.test or found.val)) == ["10.png", "11.png", "9.png"]


def test_test_rows_without_labels_are_reported_and_invalid_splits_rejected(numbered, tmp_path):
    rows = [f"{n},{CLASSES[n % 3]},train" for n in range(9)] + [f"{n},,test" for n in range(9, 12)]
    found = load("--data_dir", tmp_path, "--train_list", put_text(tmp_path / "t.csv", "id,label,split", *rows))
    assert found.has_holdout and "Not used: 3 images in the data folder itself" in found.notes[1]
    with pytest.raises(UserError, match="line 2: '2' in the column split"):
        load("--data_dir", tmp_path, "--train_list", put_text(tmp_path / "t.csv", "id,label,split", "0,a,2", "1,b,1"))


NAMES = [
    ["golden retriever", "labrador retriever", "collie", "border collie"],
    ["fox terrier", "wire fox terrier", "english setter", "old english sheepdog"],
    ["red shirt", "blue shirt", "red shoe", "blue shoe"],
    ["tench, Tinca tinca", "goldfish, Carassius auratus", "Boeing 707", "T-shirt/top"],
]
MULTI_LABEL_CELLS = [
    ["torn", "faded", "torn faded", "stained"],
    ["bag coat", "coat shirt", "bag shirt", "bag coat"],
    ["16 0", "7 1", "5", "3"],
    ["a;b", "c", "d", "e"],
    ["cat,dog", "bird", "fish", "ant"],
]


def labelled(root, cells):
    put_images(root, *(f"p{n}.png" for n in range(len(cells))))
    pd.DataFrame({"image": [f"p{n}" for n in range(len(cells))], "kind": cells}).to_csv(root / "t.csv", index=False)
    return root / "t.csv", root


@pytest.mark.parametrize("names", NAMES)
def test_names_of_several_words_stay_one_class(tmp_path, names):
    assert read_list(*labelled(tmp_path, names)).classes == sorted(names)


@pytest.mark.parametrize("cells", MULTI_LABEL_CELLS)
def test_cells_with_multiple_labels_need_a_flag(tmp_path, cells):
    with pytest.raises(UserError, match="--multi_label.*--no_multi_label"):
        read_list(*labelled(tmp_path, cells))
    assert len(read_list(*labelled(tmp_path, cells), multi_label=False).classes) == len(set(cells))


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["b a", "a", "", "c  a"], ["a|b", "a", "", "a|c"]),
        (["a b", "a,c", "b; c", "c|a|a", "nan"], ["a|b", "a|c", "b|c", "a|c", ""]),
        (["hot dog;bun", "hot dog", "dog", "ice cream"], ["bun|hot dog", "hot dog", "dog", "ice cream"]),
        (["['hot dog', 'bun']", "[]", "['bun' 'egg']"], ["bun|hot dog", "", "bun|egg"]),
        (["10 2", "02", "1 200"], ["2|10", "2", "1|200"]),
        (["['sand, dunes']", "['sea', 'sand, dunes']"], ["sand, dunes", "sand, dunes|sea"]),
        (["0 1 0", "1 0 1", "0 0 0"], ["1", "0|2", ""]),
        (["[0.0, 1.0, 0.0]", "[1, 0, 1]"], ["1", "0|2"]),
    ],
)
def test_multiple_labels_in_a_cell(tmp_path, cells, wanted):
    assert read_list(*labelled(tmp_path, cells), multi_label=True).label_texts() == wanted


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("t.csv", ["image,a,b,c", "p0,1,1,0", "p1,0,0,0", "p2,0,1,1"]),
        ("t.txt", ["3", "a b c", "p0.png 1 1 -1", "p1.png -1 -1 -1", "p2.png -1 1 1"]),
        ("t.csv", ["image,a,b,c,train", "p0,1,1,0,0", "p1,0,0,0,0", "p2,0,1,1,0"]),
        ("t.txt", ["p0.png a b", "p1.png", "p2.png c b"]),
        ("t.csv", ["image,tag", "p0,a", "p2,c", "p0,b", "p1,", "p2,b"]),
        ("t.jsonl", [json.dumps({"file": f"p{n}", "tags": list(names)}) for n, names in enumerate(["ab", "", "cb"])]),
    ],
)
def test_other_multi_label_formats(tmp_path, name, lines):
    put_images(tmp_path, "p0.png", "p1.png", "p2.png")
    assert read_list(put_text(tmp_path / name, *lines), tmp_path, multi_label=True).label_texts() == ["a|b", "", "b|c"]
    with pytest.raises(UserError):
        read_list(tmp_path / name, tmp_path)


@pytest.mark.parametrize(
    ("table", "cell"),
    [
        ("t.csv", "all/train/boot/0007.png"),
        ("t.csv", "/all/train/boot/0007.png"),
        ("t.csv", "/home/someone/set/all/train/boot/0007.png"),
        ("t.csv", "{root}/all/train/boot/0007"),
        ("meta/t.csv", "../all/train/boot/0007.png"),
        ("all/train/t.csv", "boot/0007.png"),
        ("meta/train.txt", "boot/0007"),
        ("t.csv", "0007.PNG"),
        ("t.csv", "7"),
    ],
)
def test_where_a_path_may_start(tmp_path, table, cell):
    put_images(tmp_path, "all/train/boot/0007.png", "all/val/boot/0007.png")
    split = read_list(put_text(tmp_path / table, "image,label", f"{cell.format(root=tmp_path)},a"), tmp_path)
    assert split.read(0) == (tmp_path / "all/train/boot/0007.png").read_bytes()


def test_a_missing_file_is_not_replaced_by_a_file_of_the_same_name_in_another_split(tmp_path):
    put_images(tmp_path, "train/0.png", "train/1.png", "test/1.png", "test/2.png")
    split = read_list(put_text(tmp_path / "train.csv", "2,a", "0,a", "1,b"), tmp_path)
    assert contents(split) == {"2": "a", "train/0.png": "a", "train/1.png": "b"}


def test_a_list_of_paths_alone_uses_the_folders_as_classes(tmp_path):
    put_images(tmp_path / "images", "apple pie/1.jpg", "apple pie/2.jpg", "waffles/3.jpg")
    split = read_list(put_text(tmp_path / "meta/train.txt", "apple pie/1", "waffles/3"), tmp_path)
    assert contents(split) == {"images/apple pie/1.jpg": "apple pie", "images/waffles/3.jpg": "waffles"}
    with pytest.raises(UserError, match="no label column"):
        read_list(put_text(tmp_path / "t.txt", "1.jpg", "2.jpg"), tmp_path)
    put_images(tmp_path, "c/church/indoor/4.jpg", "k/kennel/indoor/5.jpg", "a/abbey/6.jpg")
    with pytest.raises(UserError, match="one class or two"):
        read_list(put_text(tmp_path / "t.txt", "4.jpg", "5.jpg", "6.jpg"), tmp_path)


@pytest.mark.parametrize(
    ("lines", "flags"),
    [
        (
            [
                "11",
                "boot coat shirt",
                *(f"{n}.png {' '.join('1' if n % 3 == k else '-1' for k in range(3))}" for n in range(12)),
            ],
            {},
        ),
        (["image_id class path", *(f"{n} {CLASSES[n % 3]} {n}.png" for n in range(12))], {}),
        ([f"p{n} {n}.png {CLASSES[n % 3]} source" for n in range(12)], {"label_column": ["3"]}),
        ([f"{n + 1} {n}.png {CLASSES[n % 3]}" for n in range(12)], {}),
    ],
)
def test_lists_with_spaces_and_more_than_a_path_and_a_label(numbered, tmp_path, lines, flags):
    assert contents(read_list(put_text(tmp_path / "t.txt", *lines), tmp_path, **flags)) == numbered[1]


def test_long_format_keeps_names_intact_and_rejects_a_presence_column(numbered, tmp_path):
    file = put_text(tmp_path / "t.csv", "image,label", "0,golden retriever", "0,tennis ball", "1,cat")
    assert read_list(file, tmp_path, multi_label=True).label_texts() == ["golden retriever|tennis ball", "cat"]
    with pytest.raises(UserError, match="Confidence.*absent"):
        read_list(put_text(file, "image,label,Confidence", "0,cat,1", "0,dog,0", "1,dog,1"), tmp_path, multi_label=True)
