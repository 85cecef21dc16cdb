"""Turns figures into ratios to the best peer, and those into a table, a verdict or a chart."""

import math
from html import escape
from typing import NamedTuple

from bench.harness import PEERS, PRODUCT
from bench.workloads import ROWS

Medians = dict[str, dict[str, float]]  # row -> subject -> figure
# A ratio is the quotient of two noisy figures, so only a fall below this share of the baseline counts.
TOLERANCE = 0.7


class Lead(NamedTuple):
    peer: str
    ratio: float


def advantage(row: str, figure: float, other: float) -> float:
    """How many times better `figure` is than `other`."""
    high, low = (figure, other) if ROWS[row].unit.endswith("/s") else (other, figure)
    return high / low if low > 0 else math.nan  # an added time can be lost in the noise


def ranked(row: str, figures: dict[str, float]) -> list[str]:
    return sorted(figures, key=figures.__getitem__, reverse=ROWS[row].unit.endswith("/s"))


def best_peer(row: str, figures: dict[str, float]) -> str | None:
    return next((name for name in ranked(row, figures) if name in (ROWS[row].peers or PEERS)), None)


def leads(medians: Medians) -> dict[str, Lead]:
    return {
        row: Lead(peer, advantage(row, figures[PRODUCT], figures[peer]))
        for row, figures in medians.items()
        if PRODUCT in figures and (peer := best_peer(row, figures))
    }


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def table(row: str, figures: dict[str, float]) -> str:
    title, unit, target, *_ = ROWS[row]
    peer = best_peer(row, figures)
    lines = [f"{row}: {title}"]
    for subject in ranked(row, figures):
        line = f"  {subject:<16}{number(figures[subject]):>8} {unit:<10}"
        if peer:
            ratio = advantage(row, figures[subject], figures[peer])
            line += f"{ratio:7.2f}x"
            if subject == peer:
                line += "  best peer"
            elif subject == PRODUCT:
                line += f"  target {target:g}x: {'met' if ratio >= target else 'MISSED'}"
            elif subject in PEERS and subject not in (ROWS[row].peers or PEERS):
                line += "  does not save every step"
        lines.append(line.rstrip())
    return "\n".join(lines) + "\n"


def regressions(ratios: dict[str, float], baseline: dict[str, float]) -> list[str]:
    shared = [row for row in ratios if row in baseline]
    if not shared:
        return ["this run has no ratio that the baseline has"]
    return [
        f"{row} fell from {baseline[row]:.2f}x to {ratios[row]:.2f}x"
        for row in shared
        if ratios[row] < TOLERANCE * baseline[row]
    ]


STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .title { font-size: 15px; font-weight: 600 }
.ratio { font-weight: 600 } .note { font-size: 11px; fill: #656d76 }
.page { fill: #fff } .ahead { fill: #2f6feb } .behind { fill: #d4762c } line { stroke: #8c959f }
@media (prefers-color-scheme: dark) { text { fill: #e6edf3 } .note { fill: #9198a1 } .page { fill: #0d1117 } }
"""


def chart(medians: Medians) -> str:
    """One bar for each ratio, on a linear scale, with a line where the best peer stands."""
    bars = {row: lead for row, lead in leads(medians).items() if math.isfinite(lead.ratio)}
    left, top, pitch = 290, 52, 38
    scale = 370 / max([1, *(lead.ratio for lead in bars.values())])
    bottom = top + pitch * len(bars)
    height, shapes = bottom + 30, []
    for index, (row, (peer, ratio)) in enumerate(bars.items()):
        (title, unit, *_), y, width = ROWS[row], top + pitch * index, ratio * scale
        note = f"{number(medians[row][PRODUCT])} against {number(medians[row][peer])} {unit} ({peer})"
        shapes += [
            f'<text x="{left - 12}" y="{y + 13}" text-anchor="end">{escape(title)}</text>',
            f'<text class="note" x="{left - 12}" y="{y + 27}" text-anchor="end">{escape(note)}</text>',
            f'<rect class="{"ahead" if ratio >= 1 else "behind"}" x="{left}" y="{y + 5}" '
            f'width="{width:.1f}" height="20" rx="3"/>',
            f'<text class="ratio" x="{left + max(width, scale) + 8:.1f}" y="{y + 20}">{ratio:.1f}x</text>',
        ]
    par = f"{left + scale:.1f}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="720" viewBox="0 0 720 {height}" role="img">',
            f'<style>{STYLE}</style><rect class="page" width="720" height="{height}" rx="8"/>',
            '<text class="title" x="20" y="30">Repertory: times better than the best peer on each row</text>',
            *shapes,
            f'<line x1="{par}" x2="{par}" y1="{top - 4}" y2="{bottom}" stroke-dasharray="3 3"/>',
            f'<text class="note" x="{par}" y="{bottom + 14}" text-anchor="middle">best peer</text>',
            "</svg>\n",
        ]
    )
