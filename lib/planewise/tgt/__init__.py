"""Transitive Global Translations (TGT): sparse translations between groups in an embedding."""

from planewise.tgt.explain import explain_groups, score_translations, solve_translations
from planewise.tgt.explanation import Explanation, format_changes
from planewise.tgt.groups import find_groups, read_groups
from planewise.tgt.metrics import choose_epsilon, compute_similarity, find_matches
from planewise.tgt.problem import (
    TranslationProblem,
    compute_pairwise_differences,
    keep_largest_amounts,
)
from planewise.tgt.published import Published
from planewise.tgt.search import fit_scale_factors

__all__ = [
    "Explanation",
    "Published",
    "TranslationProblem",
    "choose_epsilon",
    "compute_pairwise_differences",
    "compute_similarity",
    "explain_groups",
    "find_groups",
    "find_matches",
    "fit_scale_factors",
    "format_changes",
    "keep_largest_amounts",
    "read_groups",
    "score_translations",
    "solve_translations",
]
