"""The report as one HTML page, which has no script and loads nothing."""

import html

from affinec.analysis import figures
from affinec.analysis.owners import owners_of
from affinec.analysis.report import Costs
from affinec.analysis.summary import TextTable, process_table, setting_of, tensor_table, title_of, totals_of
from affinec.analysis.units import counted
from affinec.errors import printable
from affinec.ir.layout import LayoutIR, Tensor

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --dim: #5b6675; --page: #fff; --panel: #f1f3f6; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --dim: #9aa5b4; --page: #14181e; --panel: #232a34; } }
body { font: 14px/1.4 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 1100px;
  margin: 20px auto; padding: 0 20px; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0; } h2 { font-size: 15px; margin: 18px 0 6px; }
p, small, dt, figcaption, th { color: var(--dim); font-weight: normal; } p { margin: 4px 0; } small { font-size: 12px; }
dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(190px, 1fr)); gap: 8px; margin: 12px 0 0; }
dl div { background: var(--panel); border-radius: 6px; padding: 6px 10px; }
dd { margin: 0; font-size: 12px; color: var(--dim); } dd b { display: block; font-size: 19px; color: var(--ink); }
.row { display: flex; flex-wrap: wrap; gap: 0 32px; } .row > section { flex: 1 1 300px; min-width: 0; }
.row > #layouts { flex: 2 1 420px; }
.views { display: flex; flex-wrap: wrap; gap: 4px; }
.views input { position: absolute; opacity: 0; }
.views label { font-size: 12px; background: var(--panel); border-radius: 4px; padding: 1px 6px; cursor: pointer;
  max-width: 150px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.views input:checked + label { background: var(--ink); color: var(--page); }
.views input:focus-visible + label { outline: 2px solid #2f6fd0; }
.view { display: none; order: 1; width: 100%; } .views input:checked + label + .view { display: block; }
.pair { display: flex; gap: 24px; } figure { margin: 0; flex: 0 1 250px; }
svg { display: block; width: 100%; } svg rect { shape-rendering: crispEdges; } #traffic svg { max-width: 400px; }
svg text { font-size: 11px; fill: var(--dim); dominant-baseline: central; pointer-events: none; }
svg text.rank { fill: #1c2430; } .none { fill: var(--panel); }
.pack { fill: #e69f00; color: #e69f00; } .send { fill: #2f6fd0; color: #2f6fd0; }
.receive { fill: #009e73; color: #009e73; } .unpack { fill: #cc5a9b; color: #cc5a9b; }
.local { fill: #7d8794; color: #7d8794; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: right; padding: 2px 8px; border-bottom: 1px solid var(--panel); white-space: nowrap; }
th:first-child, td:first-child { text-align: left; white-space: normal; }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _section(name: str, title: str, remark: str, body: str) -> str:
    return f'<section id="{name}"><h2>{title} <small>{remark}</small></h2>{body}</section>'


def _table(name: str, table: TextTable) -> str:
    head = "".join(f"<th>{_text(cell)}</th>" for cell in table.header)
    rows = "".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in table.rows)
    return _section(name, _text(table.title), "", f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>")


def _held_form(layout: LayoutIR, tensor: Tensor) -> str:
    """The tensor's name, or if the layout computes it, that of the form that it is computed from."""
    held = layout.held_tensors()
    forms = (t for t in layout.tensors.values() if t.name in held and t.base == tensor.base)
    values = (t.name for t in forms if t.has_elements_of_base)
    return tensor.name if tensor.name in held else next(values, tensor.name)


def _layouts(report: Costs) -> str:
    program, views = report.program, []
    for number, cost in enumerate(report.tensors):
        tensor = program.target.tensors[cost.name]
        pair = "".join(
            f"<figure>{figures.layout_figure(owners_of(layout, _held_form(layout, tensor)))}"
            f"<figcaption>{side}: {_text(layout.name)}, {counted(layout.size, 'rank')}</figcaption></figure>"
            for side, layout in (("source", program.source), ("target", program.target))
        )
        short = ".".join(cost.name.split(".")[-2:]).removesuffix(".weight")
        views.append(
            f'<input type="radio" name="tensor" id="tensor-{number}"{"" if number else " checked"}>'
            f'<label for="tensor-{number}">{_text(short)}</label><div class="view">'
            f'<p>{_text(f"{cost.name} : {tensor.dtype}{list(tensor.shape)}")}</p><div class="pair">{pair}</div></div>'
        )
    return f'<div class="views">{"".join(views)}</div>'


def page_of(report: Costs) -> str:
    title = _text(title_of(report))
    totals = "".join(
        f"<div><dt>{_text(name)}</dt><dd><b>{_text(value)}</b>{_text(remark)}</dd></div>"
        for name, value, remark in totals_of(report)
    )
    legend = " ".join(f'<span class="{track}">&#9632;</span> {track}' for track in figures.SHOWN_TRACKS)
    shown = f"{len(figures.timeline_rows(report))} of {len(report.processes):,} processes"
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style></head><body>",
        f'<h1>{title}</h1><p>{_text(setting_of(report))}</p><dl>{totals}</dl><div class="row">',
        _section("layouts", "Layouts", "sampled, and coloured by the lowest rank that holds a part", _layouts(report)),
        _section("traffic", "Traffic", "senders down, receivers across", figures.traffic_figure(report)),
        "</div>",
        _section(
            "timeline", "Timeline", f"{shown}; stronger is busier &ensp; {legend}", figures.timeline_figure(report)
        ),
        _section("staging", "Staging", "by process", figures.staging_figure(report)),
        _table("tensors", tensor_table(report)),
        _table("processes", process_table(report)),
        *(f"<p>{_text(note)}</p>" for note in report.notes),
        "</body></html>\n",
    ]
    return "\n".join(parts)
