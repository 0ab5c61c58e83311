"""The flags that say where the images and their labels are."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SourceFlags:
    dataset: str = "folder"
    data_dir: str | None = None
    train_dir: str | None = None
    val_dir: str | None = None
    test_dir: str | None = None
    train_list: str | None = None
    val_list: str | None = None
    test_list: str | None = None
    exclude: list[str] | None = None
    classes: str | None = None
    image_column: str | None = None
    label_column: list[str] | None = None
    split_column: str | None = None
    group_column: str | None = None
    multi_label: bool = False
    given: tuple[str, ...] = ()
    """The flags that the user set."""

    def folder_of(self, split: str) -> str | None:
        return getattr(self, f"{split}_dir")

    def list_of(self, split: str) -> str | None:
        return getattr(self, f"{split}_list")

    def names(self, split: str) -> bool:
        return bool(self.folder_of(split) or self.list_of(split))

    @property
    def keeps_cells_whole(self) -> bool:
        """Whether the user has said, with --no_multi_label, that each cell names one class."""
        return "multi_label" in self.given and not self.multi_label

    @property
    def reading(self) -> str:
        """All that decides how a table is read, for the index."""
        return repr(
            [
                *(getattr(self, name) for name in COLUMN_FLAGS),
                self.multi_label,
                self.keeps_cells_whole,
                bool(self.classes),
            ]
        )


SOURCE_FLAGS = [field.name for field in dataclasses.fields(SourceFlags) if field.name != "given"]
COLUMN_FLAGS = [name for name in SOURCE_FLAGS if name.endswith("_column")]
PLACE_FLAGS = [name for name in SOURCE_FLAGS if name.endswith(("_dir", "_list")) and name != "data_dir"]
