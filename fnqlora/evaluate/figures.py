"""From verdicts to figures, as plain data for JSON and for the report."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fnqlora.evaluate import answers
from fnqlora.evaluate.judge import Judge, Verdict

INVALID = "(no label)"
_LISTED = 20  # of confusions, invalid outputs and wrong rows
_COVERAGES = 20


def mean(values: Iterable[float]) -> float:
    """Of those that are not NaN."""
    known = [float(value) for value in values if not math.isnan(value)]
    return math.fsum(known) / len(known) if known else math.nan


def interval(values: Sequence[float]) -> list[float] | None:
    """In which the mean over all such rows lies, with 95% confidence: Wilson's for a share, and else Student's."""
    from scipy import stats

    known = np.array([value for value in values if not math.isnan(value)], float)
    if len(known) and np.isin(known, (0, 1)).all():
        return list(map(float, stats.binomtest(int(known.sum()), len(known)).proportion_ci(method="wilson")))
    if len(known) < 2:
        return None
    margin = stats.t.ppf(0.975, len(known) - 1) * stats.sem(known)
    return [float(known.mean() - margin), float(known.mean() + margin)]


def classification(judge: Judge, verdicts: Sequence[Verdict], labels: Sequence[str]) -> dict[str, Any]:
    """The classes are those that a reference or a prediction has. Any answer that is no label is one more."""
    from sklearn import metrics

    expected = [answers.as_text(verdict.answer.expected) for verdict in verdicts]
    given = [answers.as_text(verdict.answer.given) for verdict in verdicts]
    free = [text if verdict.free is None else verdict.free for verdict, text in zip(verdicts, given, strict=True)]
    valid = {*labels, *expected}
    predicted = [text if text in valid else INVALID for text in given]
    classes = sorted({*expected, *predicted} - {INVALID}, key=lambda label: (label.casefold(), label))
    columns = [*classes, *[INVALID] * (INVALID in predicted)]
    by_class = metrics.precision_recall_fscore_support(expected, predicted, labels=classes, zero_division=0)
    right = [float(a == b) for a, b in zip(expected, predicted, strict=True)]
    confusions = collections.Counter(pair for pair in zip(expected, predicted, strict=True) if pair[0] != pair[1])
    invalid = collections.Counter(text for text in free if text not in valid)
    return {
        "rows": len(verdicts),
        "accuracy": float(metrics.accuracy_score(expected, predicted)),
        "interval": interval(right),
        "macro_f1": float(by_class[2].mean()),
        "free_accuracy": float(metrics.accuracy_score(expected, free)),
        "classes": _rows(("label", "precision", "recall", "f1", "rows"), classes, *(x.tolist() for x in by_class)),
        "confusions": [
            {"reference": reference, "prediction": prediction, "rows": count}
            for (reference, prediction), count in confusions.most_common(_LISTED)
        ],
        "matrix": {"labels": columns, "rows": _matrix(expected, predicted, columns)[: len(classes)]},
        "coverage": _coverage([verdict.confidence for verdict in verdicts], right),
        "invalid": invalid.total(),
        "invalid_outputs": [{"output": text, "rows": count} for text, count in invalid.most_common(_LISTED)],
        "worst": worst(judge, [verdict for verdict, score in zip(verdicts, right, strict=True) if not score]),
    }


def worst(judge: Judge, wrong: Sequence[Verdict]) -> list[dict[str, Any]]:
    """The most confident first."""
    return [
        {
            "place": judge.dataset.place(verdict.item),
            "prompt": judge.asked(verdict),
            "reference": answers.as_text(verdict.answer.expected),
            "prediction": answers.as_text(verdict.answer.given),
            "confidence": verdict.confidence,
        }
        for verdict in sorted(wrong, key=lambda verdict: -(verdict.confidence or 0))[:_LISTED]
    ]


def _matrix(expected: list[str], predicted: list[str], labels: list[str]) -> list[list[int]]:
    from sklearn import metrics

    if len(labels) == 1:  # scikit-learn warns of it.
        return [[len(expected)]]
    return metrics.confusion_matrix(expected, predicted, labels=labels).tolist()


def _coverage(confidences: list[float | None], right: list[float]) -> list[dict[str, float]]:
    """If only the rows of at least some confidence are answered: their share, and their accuracy."""
    if None in confidences:
        return []
    sure, correct = np.array(confidences, float), np.array(right)
    shares = np.arange(_COVERAGES) / _COVERAGES
    thresholds = np.unique(np.quantile(sure, shares, method="lower"))
    kept = [sure >= threshold for threshold in thresholds]
    columns = thresholds.tolist(), [float(each.mean()) for each in kept], [float(correct[each].mean()) for each in kept]
    return _rows(("confidence", "coverage", "accuracy"), *columns)


def _rows(names: Sequence[str], *columns: Sequence[Any]) -> list[dict[str, Any]]:
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
