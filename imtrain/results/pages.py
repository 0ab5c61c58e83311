"""The parts of a self-contained page."""

from collections.abc import Iterable, Sequence
from html import escape

STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #1c2128; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { overflow-wrap: anywhere } h2 { margin-top: 1.6em } small { color: #59636e }
.row { display: flex; flex-wrap: wrap; gap: 1em 2em } .row b { display: block; font-size: 1.7em }
.scroll { max-height: 32em; overflow: auto; display: inline-block; max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .7em; text-align: right; border-bottom: 1px solid #e4e7eb }
td.name, th.name { text-align: left; max-width: 24em; overflow-wrap: anywhere }
thead th { position: sticky; top: 0; background: white }
.matrix td { text-align: center; padding: .4em .5em; min-width: 1.6em }
.matrix thead th { writing-mode: vertical-rl; rotate: 180deg; text-align: left; max-height: 10em; position: static }
figure { margin: 0 } svg { max-width: 100%; height: auto }
.note { background: #fff6dd; padding: .6em 1em } code { overflow-wrap: anywhere }
.mistake { width: 160px; font-size: 13px; overflow-wrap: anywhere }
.mistake img { width: 160px; height: 160px; object-fit: contain; background: #f3f4f6 }
"""


def table(header: Sequence[str], rows: Iterable[Sequence[object]], name_columns: int) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        names = "".join(f'<{tag} class="name">{escape(str(cell))}</{tag}>' for cell in cells[:name_columns])
        numbers = "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells[name_columns:])
        return f"<tr>{names}{numbers}"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="scroll"><table><thead>{line("th", header)}</thead><tbody>{body}</tbody></table></div>'


def figures(cells: Iterable[str]) -> str:
    return '<div class="row">' + "".join(f"<div>{cell}</div>" for cell in cells) + "</div>"


def page(title: str, sections: list[str]) -> str:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    body = "\n".join([f"<h1>{escape(title)}</h1>", *sections])
    return f'<!doctype html>\n<html lang="en">{head}<style>{STYLE}</style>\n{body}</html>\n'
