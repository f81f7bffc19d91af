"""A bar chart of times, as SVG."""

import html
from typing import NamedTuple

WIDTH, LABELS, LONGEST, PITCH, TOP = 720, 230, 410, 26, 40  # pixels


class Bar(NamedTuple):
    label: str
    seconds: float
    is_ours: bool


def bars(title: str, given: list[Bar]) -> str:
    height = TOP + PITCH * len(given) + 8
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="14" fill="#1f2328">',
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
        f'<text x="12" y="24" font-weight="bold">{html.escape(title)}</text>',
    ]
    slowest = max(bar.seconds for bar in given)
    for number, (label, seconds, is_ours) in enumerate(sorted(given, key=lambda bar: bar.seconds)):
        top, length = TOP + PITCH * number, LONGEST * seconds / slowest
        colour = "#0969da" if is_ours else "#8c959f"
        lines += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{html.escape(label)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length:.1f}" height="18" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6:.1f}" y="{top + 14}">{seconds * 1e3:.0f} ms</text>',
        ]
    return "\n".join([*lines, "</svg>", ""])
