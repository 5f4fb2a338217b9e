"""Decision maps: a classifier, evaluated on the surface of an inverse projection."""

from planewise.maps.benchmark import benchmark_maps, plot_benchmark, summarize_benchmark
from planewise.maps.display import shared_legend
from planewise.maps.layers import LAYERS
from planewise.maps.map import DecisionMap
from planewise.maps.methods import decision_map
from planewise.maps.quality import Quality

__all__ = [
    "LAYERS",
    "DecisionMap",
    "Quality",
    "benchmark_maps",
    "decision_map",
    "plot_benchmark",
    "shared_legend",
    "summarize_benchmark",
]
