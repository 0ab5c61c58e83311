"""`imtrain ARGS` and `python -m imtrain ARGS` run train.py."""

import runpy
import sys

from imtrain.system.startup import scripts_folder


def main() -> None:
    sys.path.insert(0, str(scripts_folder()))
    runpy.run_path(str(scripts_folder() / "train.py"), run_name="__main__")


if __name__ == "__main__":
    main()
