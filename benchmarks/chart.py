"""The ratios of one run as a bar chart."""

LEFT, ROW, WIDTH = 190, 26, 420


def chart(bars: list[tuple[str, float]]) -> str:
    scale, height = WIDTH / max(ratio for _, ratio in bars), ROW * len(bars) + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">The best peer\'s cost, in times retinue\'s</text>',
    ]
    for row, (label, ratio) in enumerate(bars):
        top = 36 + row * ROW
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{ratio * scale:.0f}" height="19" fill="#3b6ea5"/>',
            f'<text x="{LEFT + ratio * scale + 6:.0f}" y="{top + 14}">{ratio:.1f}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
