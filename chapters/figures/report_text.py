"""Headings, paragraphs and tables of the report. Each threshold is stated on the page."""

import math
from collections.abc import Iterable

import pandas as pd
from IPython.display import Markdown

from planewise.book.markup import escape_markdown, format_table, get_display_name, span
from planewise.io import format_count
from planewise.report.sample import MAX_GROUPS, Sample
from planewise.tgt import format_changes

MAX_UNFOLDED_EXPLANATIONS = 6
MAX_LISTED_ROWS = 10
MAX_NOTE_LENGTH = 300  # Characters of a list in a table cell.
EXPLORER_HELP = Markdown(
    "In the explorer, point at a dot for its values and its row number in the file, or at any "
    "pixel for the synthetic sample that it represents. *Find* takes a row number. The layers show "
    "where the map is weak."
)
#: The meaning of each quality score, and whether the map's layout optimizes it.
SCORES = {
    "data consistency": ("samples whose pixel has the class that the model predicts", True),
    "margin rank": ("rank correlation of a sample's depth in its zone with its margin", True),
    "rival": ("low-margin samples whose nearest other zone is the runner-up class's", True),
    "error auc": ("how well a small depth identifies the model's errors; 0.5 by chance", True),
    "model error auc": ("the same for the model's margin, which needs no map", False),
    "confidence error": ("for low-margin samples, pixel against sample confidence", True),
    "pixel consistency": ("pixels that keep their class after a round trip", True),
    "accuracy": ("samples that lie in the zone of their label", True),
    "model accuracy": ("samples that the model classifies correctly", False),
    "reconstruction error": ("mean squared round-trip error, with columns from 0 to 1", False),
    "trustworthiness": ("how far neighbors on the map are neighbors in the data", False),
}


def describe_model(model, sample: Sample, held_out, as_saved) -> tuple[str, Markdown]:
    """State whether the model beats the majority class.

    `held_out` evaluates out-of-fold predictions, and is None if the model cannot be refitted.
    `as_saved` evaluates a user's model as it is, and is None for a named classifier.
    """
    if held_out is None and as_saved is None:
        hint = "Name a column of classes with `--label` to test a classifier."
        return "With no label, no classifier can be tested", Markdown(hint)
    parts = []
    if as_saved is None:
        parts.append(
            f"The model ({get_display_name(model)}) is fitted four times, so that each row is "
            f"predicted by a fit that has not seen it. It is {_format_accuracy(held_out)}"
        )
    else:
        name = escape_markdown(type(model).__name__)
        parts.append(f"As saved, your {name} is {_format_accuracy(as_saved)}")
        refit = "It cannot be refitted here, so this is a test only if it has not seen these rows."
        if held_out is not None:
            refit = (
                "It may have been trained on these rows, so it is also refitted four times, and "
                "each row is predicted by a fit that has not seen it. Refitted, it is "
                f"{_format_accuracy(held_out)}"
            )
        parts.append(refit)
    weakest = min(filter(None, [as_saved, held_out]), key=lambda evaluation: evaluation.level)
    heading = [
        "The model is no better than chance",
        "The model does not beat the majority class",
        "The model beats the majority class",
    ][weakest.level]
    if held_out is None:
        heading += ", unless it was trained on these rows" if weakest.level == 2 else ""
    elif weakest.level == held_out.level:
        heading += " on held-out rows"
    else:
        parts.append(
            "**The saved model does worse than its refits, so this table may differ from the one "
            "that it was fitted on.** For a model fitted on an array, `--columns` gives the order."
        )
    parts.append(
        f"Always predicting the most frequent class is right on {weakest.majority_accuracy:.0%}. "
        "A gain counts if a one-sided paired test gives p < 0.01."
    )
    parts += [
        [
            "Neither its accuracy nor its calibrated log loss beats the class frequencies, so "
            "nothing below is evidence that the classes differ."
        ],
        ["Its calibrated log loss does beat the class frequencies: its scores are informative."],
        [],
    ][weakest.level]
    if as_saved is not None:
        labels = sample.model_data.y
        unknown = labels[~labels.isin(model.classes_)]
        if len(unknown):
            parts.append(
                f"**Your model lacks the class {_format_names(unknown.unique())}**, so it can "
                f"never be right on {format_count(len(unknown), 'row')}."
            )
    return heading, Markdown("\n\n".join(parts))


def _format_accuracy(evaluation, z: float = 1.96) -> str:
    """Format the accuracy with its Wilson interval, and the p-value against the majority class."""
    accuracy, n, p = evaluation.accuracy, evaluation.independent_count, evaluation.accuracy_p
    center = (n * accuracy + z**2 / 2) / (n + z**2)
    radius = z * math.sqrt(n * accuracy * (1 - accuracy) + z**2 / 4) / (n + z**2)
    return (
        f"right on **{accuracy:.0%}** of the rows (95% interval: "
        f"{span([center - radius, center + radius], 'z.0%')}; against the majority class, "
        f"{'p < 0.001' if p < 0.001 else f'p = {p:.2g}'})."
    )


def describe_table(sample: Sample) -> Markdown:
    """List what was read: first the exclusions, then the features, then the other notes."""
    data, row_count = sample.data, sample.file_row_count
    numeric = data.X.select_dtypes("number").columns
    categorical = data.X.columns.drop(numeric)
    parts = [f"**{escape_markdown(data.name)}** gave {row_count:,} rows."]
    if len(data.X) < row_count:
        parts.append(f"**The analysis uses a random sample of {len(data.X):,} of them.**")
    if data.left_out.empty:
        parts.append("No row and no column was left out.\n\n")
    else:
        parts.append(f"**Left out:**\n\n{_format_notes(data.left_out)}\n\n")
    if len(numeric):
        parts.append(f"Numeric features ({len(numeric):,}): {_format_names(numeric)}.")
    if len(categorical):
        parts.append(
            f"Categorical features ({len(categorical):,}), one-hot encoded: "
            f"{_format_names(categorical)}."
        )
    if sample.model_data:
        inputs = sample.model_data.X.columns.difference(data.X.columns, sort=False)
        parts += [f"Only the model gets {_format_names(inputs)}."] if len(inputs) else []
    if data.y is not None:
        counts = data.y.value_counts().sort_index()
        classes = _format_names(f"{name} ({count:,})" for name, count in counts.items())
        parts.append(f"The label is **{escape_markdown(data.y.name)}**, with classes {classes}.")
    other_notes = data.notes.drop(data.left_out.index)
    if len(other_notes):
        parts.append(f"\n\nOther notes, with counts over all {row_count:,} rows:")
        parts.append(f"\n\n{_format_notes(other_notes)}")
    return Markdown(" ".join(parts).replace("\n\n ", "\n\n"))


def _format_notes(notes: pd.DataFrame) -> str:
    """Format a table with one row per reason. A long list follows it in a collapsed block."""
    rows, collapsed = [], []
    for (action, reason), group in notes.groupby(["what", "why"], sort=False):
        action = f"{action}, {len(group):,} times" if len(group) > 1 else action
        targets = ", ".join(group["which"])
        if len(targets) > MAX_NOTE_LENGTH:
            summary = f"<summary>{escape_markdown(action)}: {escape_markdown(reason)}</summary>"
            collapsed.append(f"<details>{summary}{escape_markdown(targets)}</details>")
            targets = f"{targets[:MAX_NOTE_LENGTH]} … (in full below)"
        rows.append({"what": action, "which": targets, "why": reason})
    return "\n\n".join([str(format_table(pd.DataFrame(rows)).data), *collapsed])


def describe_dimension(estimates: pd.DataFrame, column_count: int) -> tuple[str, Markdown]:
    """Summarize the per-sample `estimates` of the local intrinsic dimension."""
    means = estimates.pivot_table("dimension", "neighbors", "table")
    dimension, control = means["the data"].iloc[-1], means["columns shuffled"].iloc[-1]
    is_capped = estimates.loc[estimates["table"] == "the data", "capped"].iloc[-1]
    parts = [
        f"With {means.index[-1]} neighbors the estimate is {dimension:.1f}, out of "
        f"{column_count:,} encoded columns. Shuffling each column gives {control:.1f}, so"
    ]
    if dimension < 0.9 * control:
        parts.append(
            "the columns are dependent: the samples lie near a lower-dimensional manifold."
        )
    else:
        parts.append("at this scale any dependence between the columns removes few dimensions.")
    size = f"about {format_count(round(dimension), 'intrinsic dimension')}"
    if is_capped or means["the data"].pct_change().iloc[-1] > 0.05:
        size = f"at least {format_count(math.floor(dimension), 'intrinsic dimension')}"
        parts.append("The estimate has not converged, so more neighbors may raise it.")
    if dimension < 2.5:
        parts.append("A 2-D embedding can preserve most of that.")
    else:
        parts.append("A 2-D embedding must discard some of them.")
    return f"Locally, the data has {size}", Markdown(" ".join(parts))


def describe_map(decision_map, quality, sample: Sample, held_out) -> tuple[str, Markdown]:
    """State what the map shows and omits. Scores that its layout optimizes are not graded."""
    if sample.model_data is None:
        hint = "Name a column of classes with `--label`, or a fitted model with `--model`."
        return "With no label there is no classifier to map", Markdown(hint)
    if decision_map is None:
        reason = (
            "The model uses a text column with over 1,000 values, which cannot be interpolated."
        )
        return "This model cannot be mapped", Markdown(reason)
    heading = "The decision map shows the model's zones, not how well the classes separate"
    if held_out is not None and held_out.level == 0:
        heading = "The decision map shows zones that do not predict the classes of new rows"
    lines = [
        "A decision map colors each point of a 2-D surface through the data by the model's "
        "prediction. It is fitted on three quarters of the rows, and scored on the others. A saved "
        "model may have seen those too, so take its accuracy from the first section.\n",
        "- **Clean zones are no evidence.** The layout is optimized to put each sample in the zone "
        "of its predicted class, near a boundary if its margin is low, and beside its runner-up "
        "class. It achieves that on noise too. The scores marked *optimized* below can reveal a "
        "map that misdraws the model, but high values do not validate the model or the classes.",
        f"- **Neighborhoods.** Trustworthiness is {quality.trustworthiness:.2f}, where 1 means "
        "that neighbors on the map are neighbors in the data, and chance is 0.5.",
        f"- **Coverage.** {decision_map.layer('extrapolation').mean():.0%} of the map is far from "
        "any sample, and hatched. The model may also have zones off the surface.",
    ]
    if quality.missing_classes:
        lines.append(f"  These classes have no zone: {_format_names(quality.missing_classes)}.")
    return heading, Markdown("\n".join(lines))


def build_quality_table(quality) -> pd.DataFrame:
    """Tabulate the defined held-out scores, with their meanings."""
    values = quality.to_series()
    rows = [(name, float(values[name]), *SCORES[name][::-1]) for name in SCORES]
    return pd.DataFrame(rows, columns=["measure", "value", "optimized", "meaning"]).dropna()


def describe_findings(findings, model, evaluation, is_mapped: bool) -> tuple[str, Markdown]:
    """List the first rows of each finding. `evaluation` is that of `model`."""
    if findings is None:
        return "With no classifier, no row can be checked", Markdown("")
    mislabeled = findings[findings["finding"] == "mislabelled?"]
    confused = findings[findings["finding"] == "confused"].sort_values("margin", kind="stable")
    file_note = f"The file `…-rows.csv` beside a report has all {len(findings):,} rows."
    if evaluation is None and findings["confidence"].isna().all():
        reason = "The model gives no probabilities, and calibration needs `--label`."
        return "Rows are ranked by margin only", Markdown(f"{reason} {file_note}")
    heading = f"The model is uncertain about {format_count(len(confused), 'row')}"
    parts = ["Rows are numbered as a spreadsheet shows the file."]
    if evaluation is None:
        parts[0] += " The probabilities are your model's own: calibration needs `--label`."
    else:
        name = get_display_name(model) if isinstance(model, str) else "your model"
        parts[0] += "" if is_mapped else " The mapped model gives no graded held-out scores."
        parts[0] += (
            f" Each row's probabilities come from a fit ({name}) that has not seen the row, "
            "calibrated on other rows. Its prediction may therefore differ from the map's."
        )
        if evaluation.level == 0:
            reason = "A model that is no better than chance gives no evidence against a label."
            return "No label can be checked", Markdown(f"{reason} {file_note}")
        heading = (
            f"The model disputes {format_count(len(mislabeled), 'label')}, "
            f"and is uncertain about {format_count(len(confused), 'row')}"
        )
        parts += [
            "**Possibly mislabeled.** Another class is over twice as probable as the label, and "
            "the label is less probable than its class is frequent. Where classes overlap, many "
            "correct labels meet this rule, so check a row before you change it.",
            _format_rows(mislabeled, ["label", "prediction", "confidence", "label probability"]),
        ]
    parts += [
        "**Confused.** The runner-up class is at least half as probable as the prediction.",
        _format_rows(confused, ["label", "prediction", "confidence", "rival"]),
        file_note,
    ]
    return heading, Markdown("\n\n".join(parts))


def _format_rows(rows: pd.DataFrame, columns: list[str]) -> str:
    if rows.empty:
        return "There is no such row."
    # As strings, row numbers and classes such as 2024 get no thousands separator.
    head = rows[columns].head(MAX_LISTED_ROWS).dropna(axis=1, how="all").rename(index=str)
    for name in head.columns.intersection(["label", "prediction", "rival"]):
        head[name] = head[name].map(str, na_action="ignore")
    table = format_table(head.rename(columns={"rival": "runner-up"})).data
    footer = f"\n\nThese are the first {len(head)} of {len(rows):,}."
    return table + footer if len(rows) > len(head) else table


def describe_groups(explanation, sample: Sample, params) -> Markdown:
    """State the source of the groups and of their embedding."""
    name = "t-SNE" if params.projection == "tsne" else get_display_name(params.projection)
    source = "your own coordinates" if params.coordinates else f"{name} of the scaled columns"
    parts = [f"The embedding is {source}."]
    if explanation.fidelity is not None:
        parts.append(
            "It cannot project changed samples, so a fitted surrogate is drawn and explained. "
            f"On held-out rows the surrogate has a fidelity (R²) of {explanation.fidelity:.2f}."
        )
    if sample.groups is None:
        parts.append("k-means found these groups, and `…-groups.csv` gives each row's.")
        parts.append("**It partitions any data, so that is no sign that they are real.**")
    else:
        parts.append(f"The groups are the values of **{escape_markdown(sample.groups.name)}**.")
    if explanation.left_out and len(explanation.groups) == MAX_GROUPS:
        parts.append(f"At most the {MAX_GROUPS} largest are explained.")
    if explanation.left_out:
        parts.append(f"That leaves {format_count(explanation.left_out, 'row')} in no group.")
    if params.frozen:
        parts.append(f"No explanation may change {_format_names(params.frozen)}.")
    return Markdown(" ".join(parts))


def describe_pairs(explanation, names: pd.Index) -> tuple[str, Markdown]:
    """List each explanation in one direction, and the reason for each unexplained pair."""
    pairs = explanation.pairs.query("source < target")
    explained = pairs[pairs["explained"]].sort_values("features", kind="stable")
    lines = [_format_translation(explanation, pair, names) for _, pair in explained.iterrows()]
    parts, folded = lines[:MAX_UNFOLDED_EXPLANATIONS], lines[MAX_UNFOLDED_EXPLANATIONS:]
    if folded:
        summary = format_count(len(folded), "longer explanation")
        parts += [f"<details><summary>{summary}</summary>", *folded, "</details>"]
    for reason, rows in pairs[~pairs["explained"]].groupby("reason"):
        titles = map(escape_markdown, names[rows["source"]] + " and " + names[rows["target"]])
        parts.append(f"**Not explained, because {reason}:** {'; '.join(titles)}.")
    return _format_pairs_heading(pairs), Markdown("\n\n".join(parts))


def _format_translation(explanation, pair: pd.Series, names: pd.Index) -> str:
    source, target = pair["source"], pair["target"]
    title = f"{names[source]} to {names[target]}"
    scores = (
        f"Score {pair['score']:.2f} (held out {pair['held out']:.2f}, no translation "
        f"{pair['no translation']:.2f}, mean difference {pair['mean difference']:.2f})."
    )
    changes = format_changes(explanation.get_changes(source, target), context=f"{title} {scores}")
    return f"- **{escape_markdown(title)}:** {escape_markdown(changes)}. {scores}"


def _format_pairs_heading(pairs: pd.DataFrame) -> str:
    sizes = pairs.loc[pairs["explained"], "features"]
    if sizes.empty:
        return f"No pair of groups is explained: {pairs['reason'].mode()[0]}"
    features = format_count(sizes.max(), "feature")
    if sizes.min() < sizes.max():
        features = f"{sizes.min()} to {features}"
    if len(pairs) == 1:
        return f"The difference between the two groups is explained by {features}"
    verb = "is" if len(sizes) == 1 else "are"
    return f"{len(sizes)} of the {len(pairs)} pairs of groups {verb} explained, by {features}"


def build_explanation_table(explanation, names: pd.Index) -> pd.DataFrame:
    """Tabulate one row per feature of an explanation, and one per unexplained pair."""
    changes = explanation.changes[explanation.changes["explained"]].drop(columns="explained")
    table = explanation.table().drop(columns="substitutes")
    return label_pairs(table.merge(changes, "left", ["source", "target"]), names)


def label_pairs(table: pd.DataFrame, names: pd.Index) -> pd.DataFrame:
    """Replace the group indices in the columns source and target by `names`."""
    return table.assign(source=names[table["source"]], target=names[table["target"]])


def _format_names(names: Iterable, limit: int = 30) -> str:
    escaped = [escape_markdown(name) for name in names]
    remainder = f" and {len(escaped) - limit:,} more" if len(escaped) > limit else ""
    return ", ".join(escaped[:limit]) + remainder
