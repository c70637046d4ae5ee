"""One figure for a variant, from the summaries of its repeats."""

from statistics import fmean, stdev


def combine(summaries: list[dict[str, float]]) -> dict[str, float]:
    """The largest of the repeats' maxima, and the mean of all else. A metric that any repeat lacks is left out."""
    combined = {}
    for metric in summaries[0] if summaries else []:
        if all(metric in summary for summary in summaries):
            values = [summary[metric] for summary in summaries]
            combined[metric] = max(values) if metric.endswith(".max") else fmean(values)
    if len(summaries) > 1 and "step_ms.mean" in combined:
        combined["step_ms.spread"] = stdev(summary["step_ms.mean"] for summary in summaries)
    return combined
