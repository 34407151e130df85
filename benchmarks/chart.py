"""The README's chart: speed inside a training run, beside lerobot's, with every row that loses."""

import math
from xml.sax.saxutils import escape

import datasets_speed
import training

TRAIN_ROWS = {
    "cold": "No augmentation",
    "warm": "No augmentation, warm cache",
    "--augment, cold": "lerobot's transforms as --augment",
    "--augment, warm": "lerobot's transforms as --augment, warm cache",
    "transforms in Python, cold": "lerobot's transforms left in Python",
}
LOOP_ROWS = {
    "vla": "Crop, resize and jitter as augment",
    "vla, warm cache": "Crop, resize and jitter as augment, warm cache",
    "vla in Python": "Crop, resize and jitter left in Python",
}
COLD, WARM, LOSS = "#2a6fb0", "#8fb8de", "#c0392b"
WIDTH, AXIS, LONGEST, LINE = 760, 380, 310, 22


def groups(trained, datasets):
    """By title, each bar's label and ratio."""
    runs, steps = training.of_kind(trained, "train"), training.of_kind(trained, "trainer")
    ratios = {name: datasets_speed.ratio(row) for name, row in datasets.items()}
    loop_rows = {name: name for name, ratio in ratios.items() if ratio < 1} | LOOP_ROWS
    return {
        "Samples/s from the loader of framefeed train, over lerobot-train's": [
            (label, training.train_ratio(runs[name])) for name, label in TRAIN_ROWS.items()
        ],
        "Samples/s in your own loop, over the faster of lerobot and its Lance reader": [
            (label, ratios[name]) for name, label in loop_rows.items()
        ],
        "Steps/s when the model is the slow part, over lerobot's": [
            (f"A {name} of {training.STEP_S * 1e3:.0f} ms", training.trainer_ratio(row))
            for name, row in steps.items()
        ],
    }


def bar(y, label, ratio, scale):
    length = scale * math.log(ratio)
    colour = LOSS if ratio < 1 else WARM if "warm cache" in label else COLD
    figure = f"{ratio:.{2 if ratio < 1.2 else 1}f}×" + (", slower" if ratio < 1 else "")
    return (
        f'<text x="{AXIS - 30}" y="{y}" text-anchor="end">{escape(label)}</text>\n'
        f'<rect x="{AXIS + min(0, length):.0f}" y="{y - 12}" width="{max(1, abs(length)):.0f}" height="16" '
        f'fill="{colour}"/>\n'
        f'<text x="{AXIS + max(0, length) + 6:.0f}" y="{y}">{figure}</text>'
    )


def svg(trained, datasets):
    by_title, parts, y = groups(trained, datasets), [], 0
    scale = LONGEST / math.log(max(ratio for bars in by_title.values() for _, ratio in bars))
    for title, bars in by_title.items():
        y += LINE + 6
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(title)}</text>')
        parts.append(f'<path d="M{AXIS} {y + 6}v{LINE * len(bars) + 2}" stroke="#777"/>')
        parts += [bar(y := y + LINE, label, ratio, scale) for label, ratio in bars]
    note = "lerobot 0.7.1, 640×480 AV1, 2 cores, no GPU. Bars start at 1×, on a log scale."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 2 * LINE}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            f'<text x="12" y="{y + LINE + 8}" fill="#555">{note}</text>',
            "</svg>\n",
        ]
    )
