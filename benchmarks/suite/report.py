"""Results as Markdown, and as a chart."""

import math
from importlib import metadata

_PACKAGES = ("torch", "accelerate", "transformers", "peft")
_HEADER = "| Side | Median time | Quartiles | Speedup | Quartiles | Peak memory |\n" + "|---" * 6 + "|"


def versions():
    return {name: each.version for name in _PACKAGES for each in list(metadata.distributions(name=name))[:1]}


def introduction(hardware):
    packages = ", ".join(f"{name} {version}" for name, version in versions().items())
    return f"On {hardware.name}, with {packages}.\nA speedup of 2 means half the time of the table's first row."


def section(name, result):
    sides = result["sides"]
    lines = [f"## {result['title']} (`{name}`)", "", _HEADER, *(_row(*each) for each in sides.items()), ""]
    if not result["alternated"]:
        lines.append("The sides ran one after another, because they do not fit in memory together.")
    if speeds := {label: side["bytes"] / side["seconds"][1] for label, side in sides.items() if "bytes" in side}:
        each = ", ".join(f"{label} {speed / 1e9:.3g} GB/s" for label, speed in speeds.items())
        lines.append(f"The size is {sides[next(iter(speeds))]['bytes'] / 1e9:.3g} GB: {each}.")
    if "optimize" in name and {"Accelerate", "Paceline"} <= set(sides):
        lines.append(_start_up(sides["Accelerate"], sides["Paceline"]))
    if target := result.get("target"):
        measured = "not measured" if target["measured"] is None else f"{target['measured']:.3f}"
        lines.append(
            f"Paceline's time over that of {target['side']}: {measured}. The target is at most {target['at_most']}."
        )
    return "\n".join([*lines, *result["problems"]]).rstrip()


def _start_up(plain, optimized):
    cost, gain = optimized["warm_up_seconds"] - plain["warm_up_seconds"], plain["seconds"][1] - optimized["seconds"][1]
    repaid = f"{max(math.ceil(cost / gain), 0):,} steps repay that" if gain > 0 else "no number of steps repays that"
    memory = optimized["peak_bytes"] / plain["peak_bytes"]
    return f"Paceline's start takes {cost:.0f} s longer, and {repaid}. Its peak memory is {memory:.2f} of Accelerate's."


def _row(label, side):
    scale, unit = next((scale, unit) for scale, unit in _UNITS if side["seconds"][1] * scale >= 1 or unit == "µs")
    low, median, high = (_three_digits(each * scale) for each in side["seconds"])
    slow, speedup, fast = map(_three_digits, side["speedup"])
    ratios = ["1", ""] if side["speedup"] == [1, 1, 1] else [speedup, f"{slow} to {fast}"]
    cells = [label, f"{median} {unit}", f"{low} to {high}", *ratios, f"{side['peak_bytes'] / 1e6:,.0f} MB"]
    return f"| {' | '.join(cells)} |"


def draw(results, hardware, file):
    """Each library's speed against Accelerate's."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot, ticker

    results = [result for result in results.values() if "Accelerate" in result["sides"]]
    figure, axes = pyplot.subplots(figsize=(8, 1.4 + 0.55 * len(results)), layout="constrained")
    for shift, (label, colour) in enumerate({"Paceline": "#d95f02", "PyTorch": "#666666", "Fabric": "#7570b3"}.items()):
        found = [(row, each["sides"][label]["speedup"]) for row, each in enumerate(results) if label in each["sides"]]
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
