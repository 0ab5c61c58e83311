"""The flags that train.py and imtrain.pack share: where the splits are, and how tables are read."""

from functools import partial

from imtrain.options.parser import Group, add_switch
from imtrain.options.values import place


# fmt: off
def add_source_flags(group: Group) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--train_dir", type=place, metavar="DIR",
        help="its folders are the classes; with --train_list, that table's images lie here")
    add("--val_dir", type=place, metavar="DIR", help="the same for validation")
    add("--test_dir", type=place, metavar="DIR", help="the same for the test split")
    add("--train_list", type=place, metavar="FILE", help="a table of images and labels: CSV, JSON Lines or Parquet")
    add("--val_list", type=place, metavar="FILE", help="the same for validation")
    add("--test_list", type=place, metavar="FILE", help="the same for the test split")
    add("--image_column", metavar="NAME", help="a table's column of images, by header or by number from 1")
    add("--label_column", metavar="NAME", nargs="+", help="its column of labels, or several columns of 0 and 1")
    add("--split_column", metavar="NAME", help="its column that says train, val or test; true is val, false is train")
    add("--group_column", metavar="NAME", help="its column whose groups stay on one side of every split")
    add("--exclude", metavar="PATTERN", nargs="+", action="extend",
        help="paths below the data folder to leave out, such as '*/masks/*'")
    add("--classes", type=place, metavar="FILE", help="the classes' names, one on each line, in the outputs' order")
    switch("--multi_label", "an image has any number of classes; spaces, commas, semicolons or bars part a cell's")
# fmt: on
