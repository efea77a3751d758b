"""Results as a Markdown table, and as a chart."""

import math

HEADER = "| Work | Side | Median | Quartiles | Speed | Quartiles | Peak memory | Goal |\n" + "|---" * 8 + "|"


def rows(result):
    for index, (label, side) in enumerate(result["sides"].items()):
        scale, unit = next((scale, unit) for scale, unit in _UNITS if side["seconds"][1] * scale >= 1 or unit == "µs")
        low, median, high = (_three_digits(each * scale) for each in side["seconds"])
        slow, speed, fast = map(_three_digits, side["speed"])
        cells = [result["title"] * (index == 0), label, f"{median} {unit}", f"{low} to {high}"]
        cells += [speed, f"{slow} to {fast}"] if index else ["1", ""]
        cells.append(f"{side['peak_bytes'] / 1e6:,.0f} MB")
        goal = result["goal"] if index == 1 else None
        cells.append("" if goal is None else f"{goal:g}, {'met' if side['speed'][1] >= goal else '**missed**'}")
        yield f"| {' | '.join(cells)} |"


def draw(results, hardware, file):
    """Each library's speed against Accelerate's."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot, ticker

    results = [result for result in results.values() if "Accelerate" in result["sides"]]
    figure, axes = pyplot.subplots(figsize=(8, 1.4 + 0.55 * len(results)), layout="constrained")
    for shift, (label, colour) in enumerate({"Paceline": "#d95f02", "PyTorch": "#666666", "Fabric": "#7570b3"}.items()):
        found = [(row, each["sides"][label]["speed"]) for row, each in enumerate(results) if label in each["sides"]]
        if found:
            places = [row + 0.26 * (shift - 1) for row, _ in found]
            spread = [[mid - low for _, (low, mid, _) in found], [high - mid for _, (_, mid, high) in found]]
            lengths = [speed[1] - 1 for _, speed in found]
            name = "Hand-tuned PyTorch" if label == "PyTorch" else label
            axes.barh(places, lengths, 0.24, left=1, xerr=spread, color=colour, label=name, error_kw={"lw": 0.8})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
    axes.set_yticks(range(len(results)), [result["title"] for result in results])
    axes.invert_yaxis()
    axes.set_xlabel(f"Times as fast as Accelerate, on {hardware} (median and quartiles)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(file, dpi=110)


_UNITS = ((1, "s"), (1e3, "ms"), (1e6, "µs"))


def _three_digits(value):
    return f"{value:.{max(0, 2 - math.floor(math.log10(max(value, 1))))}f}"
