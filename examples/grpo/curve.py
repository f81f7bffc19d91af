"""The reward of each step, as SVG."""

LEFT, TOP, WIDTH, HEIGHT = 44, 34, 640, 180  # of the plot, in pixels


def drawn(rewards: list[float], killed_after: int) -> str:
    def x(step: int) -> float:
        return round(LEFT + WIDTH * step / len(rewards), 1)

    def y(reward: float) -> float:
        return round(TOP + HEIGHT * (1 - reward), 1)

    points = " ".join(f"{x(step)},{y(reward)}" for step, reward in enumerate(rewards, 1))
    lines = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="244" font-size="13" '
        'font-family="sans-serif" fill="#1f2328">',
        '<rect width="720" height="244" rx="6" fill="#ffffff"/>',
        '<text x="12" y="20" font-weight="bold">The share of right answers, by step</text>',
        *(f'<path d="M{LEFT} {y(r)}h{WIDTH}" stroke="#d0d7de"/>' for r in (0, 0.5, 1)),
        *(f'<text x="12" y="{y(r) + 4}">{r}</text>' for r in (0, 0.5, 1)),
        *(f'<text x="{x(s) - 6}" y="234">{s}</text>' for s in range(0, len(rewards) + 1, 10)),
        f'<path d="M{x(killed_after)} {TOP}v{HEIGHT}" stroke="#cf222e" stroke-dasharray="4"/>',
        f'<text x="{x(killed_after) + 6}" y="{y(0) - 8}" fill="#cf222e">trainer killed</text>',
        f'<polyline points="{points}" fill="none" stroke="#0969da" stroke-width="2"/>',
    ]
    return "\n".join([*lines, "</svg>", ""])
