"""TEMPORARY"""

import ast
from pathlib import Path
from typing import Any

from imtrain.system.errors import UserError
from imtrain.system.files import write_text


def smart_round(x: float, base: int | None = None) -> int:
    """Round to a positive multiple of `base`, which defaults to 8, to 16 above 128, and to 32 above 256."""
    if base is None:
        base = 32 if x > 256 else 16 if x > 128 else 8
    return max(base, round(x / base) * base)


def save_pyobj(filename: Path | str, data: Any) -> None:
    """Write plain data as a Python literal."""
    write_text(Path(filename), repr(data) + "\n")


class _NonFiniteFloats(ast.NodeTransformer):
    """`repr` writes inf and nan as bare names, which `ast.literal_eval` rejects."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def load_pyobj(filename: Path | str) -> Any:
    """Read what `save_pyobj` wrote, without running any code."""
    try:
        return ast.literal_eval(_NonFiniteFloats().visit(ast.parse(Path(filename).read_bytes(), mode="eval")))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{filename} is damaged. Remove it, and run again with --auto_resume.") from error
