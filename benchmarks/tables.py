"""Results as Markdown."""


def markdown(header, rows):
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)
    )


def seconds(figure, digits=2):
    middle, low, high = (f"{figure[key]:.{digits}f}" for key in ("median", "min", "max"))
    return middle if low == high else f"{middle} ({low}–{high})"
