"""Conversion of format 1, the bare pickles of version 0.2.0, to the current classes.

Each object is converted in place while it is unpickled, so its attributes are already converted.
"""

import dataclasses
import pickle
import pkgutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import joblib
import numpy as np

from planewise.features import InputSpace, Samples, TableEncoder
from planewise.models import adapters, classifier
from planewise.tgt.problem import FeatureDomain
from planewise.units import AffineMap

type State = dict[str, Any]

#: Each line: the name in format 1, the current name, and renamed attributes or methods as old=new.
RENAMES = """
columns.Columns tables.FeatureSchema
datasets.coding.Coding features.TableEncoder numeric=numeric_names _numeric_names=_numeric_index \
    states=indicators _by_dtype=_columns_by_dtype
datasets.coding.State features.encoder.Indicator
datasets.scaling.UnitScale features.scaling.ColumnScaler warp=nonlinearity least=lower_bounds \
    most=upper_bounds codes=discrete_values
datasets.scaling.Warp features.scaling.ColumnTransform knees=cofactors ranked=ranked_values
datasets.shares.Shares features.IndicatorSchema coding=encoder
inverses.fit.Inverse inverses.Inverse coding=encoder to_unit=to_features
inverses.kernel.KernelInverse inverses.KernelInverse
inverses.triangles.Triangles inverses.Triangulation
maps.answers.Answers models.Predictions codes=class_indices logarithmic=is_logarithmic
maps.calling.Caller models.adapters.InputAdapter
maps.calling.Module models.adapters.TorchAdapter
maps.fisher.Ends maps.fisher.Endpoints
maps.fisher.FisherMetric maps.fisher.FisherMetric X=features ends=endpoints longest=max_euclidean \
    widest=max_fisher nearest=find_neighbors
maps.fisher.Paths maps.fisher.FisherMetric classifier=space logits=affine_logits
maps.guided.fit.GuidedProjection maps.guided.GuidedProjection classifier=space sheet=inverse
maps.guided.layout.Layout maps.layout.Layout rules=objective crowding=density_costs
maps.guided.rules.Rules maps.layout.LayoutObjective scale=normalizer
maps.guided.rules.Scale maps.layout.MarginNormalizer top=max_margin
maps.guided.sheet.Sheet maps.guided.GridInterpolator floor=thresholds
maps.guided.zones.Zones maps.layout.Zones codes=class_indices
maps.model.Classifier features.InputSpace
maps.pixels.Grid maps.grid.Grid interpolation=compute_interpolation
maps.steering.Bump maps.surface.GaussianWeight centre=center
maps.steering._offset maps.surface._apply_offset
maps.steering._pin maps.surface._override_values
maps.steering._shifted maps.surface._apply_shift
maps.surfaces.Surface maps.surface.Surface pins=overrides
maps.surfaces._own maps.methods._apply_user_projection
maps.surfaces._own_inverse maps.methods._apply_user_inverse
maps.surfaces._project maps.methods._project_inputs
maps.view.DecisionMap maps.DecisionMap classifier=space codes=class_indices
neighbors.nearest neighbors.find_nearest_neighbors
networks.frozen.Network networks.numpy_network.NumpyNetwork
projections.adapt.BlackBox projections.adapters.FunctionProjector output=compute_output
projections.adapt.Module projections.adapters.TorchProjector
projections.classic.Sigmoid projections.classic.SigmoidKernelProjector
projections.estimators.Affine units.AffineMap centre=center
projections.estimators.Composed projections.adapters.PipelineProjector first=preprocess \
    last=projector
projections.estimators.Kernel projections.adapters.KernelProjector norms=squared_norms name=kernel
projections.fit.Projection projections.Projection
projections.manifold.Barycentric projections.classic.LleProjector
projections.manifold.Geodesic projections.classic.IsomapProjector
projections.manifold.Samples projections.classic.NeighborIndex centre=center
projections.projector.Encoder projections.projector.EncoderProjector
projections.projector.Linear projections.projector.LinearProjector
projections.projector.Rescaled projections.projector.RescaledProjector
projections.umap.Umap projections.umap.UmapProjection
tgt.explanation.Explanation tgt.Explanation
"""


def load_format_1(path: Path) -> Any:
    """Load a pickle or a joblib dump, and convert the objects of version 0.2.0 in it."""
    targets: dict[str, Any] = {}
    methods: dict[tuple[type, str], str] = {}
    for old_name, new_name, *pairs in map(str.split, RENAMES.strip().splitlines()):
        target = pkgutil.resolve_name(f"planewise.{new_name}")
        renames = dict(pair.split("=") for pair in pairs)
        methods |= {(target, old): new for old, new in renames.items()}
        if isinstance(target, type) and not issubclass(target, tuple):
            target = _make_placeholder(target, renames, CONVERTERS.get(old_name))
        targets[f"planewise.{old_name}"] = target

    def get_method(instance: object, name: str) -> Any:
        return getattr(instance, methods.get((type(instance), name), name))

    targets["builtins.getattr"] = get_method  # A bound method is pickled as a call of getattr.

    def find_class(unpickler: Any, module: str, name: str) -> Any:
        target = targets.get(f"{module}.{name}")
        return target or pickle._Unpickler.find_class(unpickler, module, name)

    # joblib.load has no argument for an unpickler.
    with mock.patch.object(joblib.numpy_pickle.NumpyUnpickler, "find_class", find_class):
        return joblib.load(path)


def _make_placeholder(
    target: type, renames: dict[str, str], convert: Callable[[State], Any] | None
) -> type:
    """Return a class whose instances become instances of `target` when their state is set."""

    class Placeholder(target):
        def __setstate__(self, state: State) -> None:
            state = {renames.get(name, name): value for name, value in state.items()}
            cls, changes = target, convert(state) if convert else {}
            if not isinstance(changes, dict):  # The converter built the replacement itself.
                cls, changes = type(changes), vars(changes)
            state |= changes
            if dataclasses.is_dataclass(cls):  # Drops cached properties and removed attributes.
                names = state.keys() & {field.name for field in dataclasses.fields(cls)}
                state = {name: state[name] for name in names}
            self.__dict__.update(state)
            object.__setattr__(self, "__class__", cls)

    return Placeholder


def _convert_encoder(state: State) -> State:
    groups = state["_columns_by_dtype"]
    if state["_is_matrix"]:
        groups = {np.result_type(*groups): list(range(len(state["numeric_names"])))}
    return {"_columns_by_dtype": groups, "_integer_range": None}


def _convert_predictions(state: State) -> State:
    scores = state["probabilities"]
    if state["is_logarithmic"]:
        scores = np.log(np.maximum(scores, np.finfo(float).tiny))
    return {"scores": scores}


def _convert_module(state: State) -> adapters.TorchAdapter:
    import torch

    weight = next(state["module"].parameters(), torch.empty(0))
    return adapters.TorchAdapter(state["module"], weight.dtype, weight.device)


def _convert_caller(state: State) -> adapters.InputAdapter | adapters.TorchAdapter:
    function, schema, names = state["function"], state["columns"], state["names"]
    if isinstance(function, adapters.TorchAdapter):
        return function
    convert = schema.select_columns if schema.library == "pandas" else adapters._return_unchanged
    if state["as_array"]:
        convert = adapters._convert_to_array
    elif names not in (None, schema.names):
        convert = partial(adapters._select_columns, names)
    return adapters.InputAdapter(function, convert)


def _convert_classifier(state: State) -> InputSpace:
    output_type = "probabilities" if state["score"] else "labels"
    if state["logits"] and state["score"]:
        output_type = "scores" if state["predict"] else "logits"
    adapter = classifier.ClassifierAdapter(
        batch_size=max(1, 2**20 // max(len(state["coding"].names), 128)),
        output_type=output_type,
        score_function=state["score"],
        label_function=state["predict"],
        output_key=state["output"],
        is_thread_safe=state["thread_safe"],
        classes=state["classes"],
        label_values=state["classes"],
    )
    return _build_space(state["coding"], adapter)


def _build_space(encoder: TableEncoder, adapter: Any = None) -> InputSpace:
    sample = encoder.columns.restore_type(encoder.decode(np.zeros((1, len(encoder.names)))))
    return InputSpace(adapter, encoder, adapters.InputFormat.from_inputs(sample))


def _set_margin_unit(space: InputSpace, is_logarithmic: bool) -> State:
    unit = "log-probability" if is_logarithmic else "probability"
    object.__setattr__(space.classifier, "margin_unit", unit)
    return {}


def _convert_paths(state: State) -> State:
    space, logits = state["space"], state["affine_logits"]
    object.__setattr__(space.classifier, "decision_function", logits)
    return {"affine_logits": logits and space._compute_logits}


def _convert_partial(function: Any) -> Any:
    """Convert the arguments of a surface's projection or inverse, which may be nested."""
    if not isinstance(function, partial) or not function.func.__module__.startswith("planewise."):
        return function
    first, *rest = map(_convert_partial, function.args)
    if function.func.__name__ == "_apply_user_projection":
        return partial(function.func, *rest)
    return partial(
        function.func, _build_space(first) if type(first) is TableEncoder else first, *rest
    )


def _convert_map(state: State) -> State:
    space, other = state["space"], state["other_classifier"]
    _set_margin_unit(space, state["answers"].is_logarithmic)
    restore_type = space.encoder.columns.restore_type
    samples = fitted = Samples(restore_type(state["X"]), state["y"], state["answers"])
    if state["fitted"] is not None:
        fitted = space.read_samples(restore_type(state["fitted"]))
    if other is not None:
        _set_margin_unit(other, other.classifier.predict(fitted.inputs).probabilities.all())
        predictions = other.classifier.predict(samples.inputs)
        other = other, dataclasses.replace(samples, predictions=predictions)
    return {"samples": samples, "fitted_samples": fitted, "comparison": other}


def _convert_function_projector(state: State) -> State:
    function: Any = getattr(state["projection"], "transform", state["projection"])
    select_columns = partial(np.take, indices=state["positions"], axis=1)
    return {
        "adapter": adapters.InputAdapter(function, state["fitted"].restore_type),
        "schema": SimpleNamespace(restore_type=select_columns),  # Format 1 has no schema of X.
    }


def _convert_projection(state: State) -> State:
    is_scaled = state["name"] == "vae" and state["scale"] is not False
    return {"scale": is_scaled, "scaled_": is_scaled}


#: By the name in format 1, a function that returns new attributes or a replacement object.
#: FisherMetric and Explanation have kept their names, so their converters accept current objects.
CONVERTERS: dict[str, Callable[[State], Any]] = {
    "datasets.coding.Coding": _convert_encoder,
    "maps.answers.Answers": _convert_predictions,
    "maps.calling.Caller": _convert_caller,
    "maps.calling.Module": _convert_module,
    "maps.fisher.FisherMetric": lambda state: vars(state["paths"]) if "paths" in state else {},
    "maps.fisher.Paths": _convert_paths,
    "maps.guided.fit.GuidedProjection": lambda s: _set_margin_unit(s["space"], s["logarithmic"]),
    "maps.model.Classifier": _convert_classifier,
    "maps.surfaces.Surface": lambda s: {
        n: _convert_partial(s[n]) for n in ("projection", "inverse")
    },
    "maps.view.DecisionMap": _convert_map,
    "projections.adapt.BlackBox": _convert_function_projector,
    "projections.adapt.Module": lambda state: {"adapter": _convert_module(state)},
    "projections.fit.Projection": _convert_projection,
    "projections.projector.Rescaled": lambda state: {"input_map": AffineMap(0.0, state["units"])},
    "tgt.explanation.Explanation": lambda state: {"domain": state.get("domain", FeatureDomain())},
}
