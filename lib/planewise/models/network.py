"""Splitting a torch module at a hidden layer: its activations, and the head that follows them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from planewise.models.adapters import use_eval_mode
from planewise.models.batches import Batch
from planewise.models.classifier import convert_model_errors
from planewise.tables import as_table
from planewise.validation import InputError, validate_choice

PENULTIMATE = "penultimate"
MAX_TESTED_LAYERS = 24  # For the suggestions of an error message.
MAX_SUGGESTED_LAYERS = 6
INPUT_HINT = "It must accept a batch of X as it is given here."
TEXT_HINT = (
    'If it takes tokens, pass `tokenizer(texts, padding=True, return_tensors="pt")` as X, and '
    "`samples=texts`."
)


@dataclass(frozen=True)
class Layer:
    """The output of the last call of the submodule at `path`, or its input if `is_input`."""

    path: str
    is_input: bool = False

    @property
    def name(self) -> str:
        """The value of `feature_layer` that selects this layer."""
        return PENULTIMATE if self.is_input else self.path


@dataclass(frozen=True, eq=False)
class Network:
    """A user's module, with one sample and the order in which its submodules run on that sample."""

    module: nn.Module
    example: Batch
    casts_integers: bool
    events: tuple[tuple[str, bool], ...] = ()  # The path, and whether its call starts or ends.

    @classmethod
    def from_module(cls, module: nn.Module, batch: Batch) -> Self:
        """Trace `module` on the first sample of `batch`. Integers are cast if it rejects them."""
        network = cls(unwrap_module(module), select_sample(batch, 0), casts_integers=False)
        with convert_model_errors(_get_hint(batch)):
            try:
                return network._trace_calls()
            except RuntimeError:
                with suppress(RuntimeError):
                    return replace(network, casts_integers=True)._trace_calls()
                raise

    def find_layer(self, layer: Any) -> Layer:
        """Resolve a name, a submodule, or "penultimate": the input of the last linear layer."""
        modules = dict(self.module.named_modules())
        paths = list(dict.fromkeys(path for path, _ in reversed(self.events)))
        if isinstance(layer, nn.Module):
            layer = next((path for path in paths if modules[path] is layer), None)
            if layer is None:
                raise InputError("The layer is not a submodule that the network calls.")
        elif layer == PENULTIMATE and layer not in paths:
            for path in ["", *paths] if isinstance(self.module, nn.Linear) else paths:
                if isinstance(modules[path], nn.Linear):
                    return Layer(path, is_input=True)
            raise InputError(f"The network calls no nn.Linear. Name a layer, such as {paths[:6]}.")
        elif isinstance(layer, str) and layer not in paths:
            layer = layer.removeprefix("_orig_mod.").removeprefix("module.")
        return Layer(validate_choice("layer", layer, [*paths, PENULTIMATE]))

    def move_batch(self, batch: Batch) -> Batch:
        """Return the inputs of `batch` on the network's device."""
        device = getattr(self._find_weight(), "device", None)
        return batch.map_inputs(lambda x: x.to(device) if torch.is_tensor(x) else x)

    def call_module(self, batch: Batch) -> dict[Any, torch.Tensor]:
        """Return the tensors among the outputs for a copy of `batch`, by position or key."""
        weight = self._find_weight()

        def convert_input(value: Any) -> Any:
            if not torch.is_tensor(value) or weight is None:
                return value.clone() if torch.is_tensor(value) else list(value)
            dtype = weight.dtype if value.is_floating_point() or self.casts_integers else None
            return value.detach().to(weight.device, dtype, copy=True)

        batch = batch.map_inputs(convert_input)
        return _list_tensors(self.module(*batch.args, **batch.kwargs))

    def capture_layers(
        self, batch: Batch, layers: Sequence[Layer]
    ) -> tuple[list[torch.Tensor], dict[Any, torch.Tensor]]:
        """Return the activations of `layers` and the network's outputs, from one call."""
        captured: dict[Layer, torch.Tensor] = {}
        results: dict[Layer, Any] = {}

        def store_activation(layer: Layer, _: nn.Module, args: Any, output: Any) -> None:
            if tensors := _list_tensors(args if layer.is_input else output):
                captured[layer] = next(iter(tensors.values())).clone()  # Later ops may be in place.
                results[layer] = output if layer.is_input else None

        with self._prepare_call() as stack, convert_model_errors(_get_hint(batch)):
            for layer in layers:
                module = self.module.get_submodule(layer.path)
                stack.enter_context(module.register_forward_hook(partial(store_activation, layer)))
            outputs = self.call_module(batch)
        outputs = {key: _restore_batch_axis(value, len(batch)) for key, value in outputs.items()}
        activations = []
        for layer in layers:
            activation = _restore_batch_axis(captured.get(layer, torch.empty(0)), len(batch))
            if len(activation) != len(batch) or not activation.numel():
                raise InputError(
                    f"The layer {layer.name!r} must have one row for each of {len(batch)} samples; "
                    f"got shape {tuple(activation.shape)}."
                )
            if layer.is_input and activation.ndim == 3:
                activation = _select_scored_tokens(activation, results[layer], outputs)
            activations.append(activation)
        return activations, outputs

    def list_heads(self, layer: Layer, template: torch.Tensor, key: Any) -> list["Head"]:
        """List the candidates for the remainder of the network after `layer`, fastest first."""
        paths, depth = [layer.path] * layer.is_input, 0
        ends = [index for index, event in enumerate(self.events) if event == (layer.path, False)]
        for path, is_start in self.events[ends[-1] + 1 :] if ends else ():
            paths += [path] * (is_start and depth == 0)
            depth = depth + 1 if is_start else max(0, depth - 1)
        modules = [self.module.get_submodule(path) for path in paths]
        template = template[:0].clone()
        return [ChainHead(template, modules), HookHead(template, self, layer, len(ends), key)]

    def suggest_layers(self, refused: Layer, examples: list[Batch], key: Any) -> list[str]:
        """Name layers whose head reproduces the output `key`: parents of `refused`, then others."""
        parents = [refused.path.rsplit(".", n)[0] for n in range(1, refused.path.count(".") + 1)]
        ends = [path for path, is_start in reversed(self.events) if not is_start]
        names = []
        for name in list(dict.fromkeys([*parents, PENULTIMATE, *ends]))[:MAX_TESTED_LAYERS]:
            with suppress(InputError, RuntimeError):
                layer = self.find_layer(name)
                results = [self.capture_layers(example, [layer]) for example in examples]
                activations = torch.cat([each[0] for each, _ in results])
                expected = torch.cat([outputs[key] for _, outputs in results])
                heads = self.list_heads(layer, activations, key)
                features = as_array(activations)
                if layer != refused and any(h.matches_outputs(features, expected) for h in heads):
                    names.append(name)
            if len(names) == MAX_SUGGESTED_LAYERS:
                break
        first, *others = self.example.inputs
        is_continuous = not others and torch.is_tensor(first) and first.is_floating_point()
        return names + ["input"] * is_continuous

    def _find_weight(self) -> torch.Tensor | None:
        tensors = chain(self.module.parameters(), self.module.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), None)

    @contextmanager
    def _prepare_call(self) -> Iterator[ExitStack]:
        """Enter eval mode without gradients, and yield a stack that removes hooks."""
        with use_eval_mode(self.module), torch.no_grad(), ExitStack() as stack:
            yield stack

    def _trace_calls(self) -> Self:
        events: list[tuple[str, bool]] = []

        def append_event(event: tuple[str, bool], *_: Any) -> None:
            events.append(event)

        with self._prepare_call() as stack:
            for path, module in self.module.named_modules():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    start, end = (partial(append_event, (path, each)) for each in (True, False))
                    stack.enter_context(module.register_forward_pre_hook(start))
                    stack.enter_context(module.register_forward_hook(end))
            self.call_module(self.example)
        return replace(self, events=tuple(events))


class Head(nn.Module):
    """Computes class scores from flattened activations. `template` has their shape and dtype."""

    def __init__(self, template: torch.Tensor) -> None:
        super().__init__()
        self.template, self.training = template, False

    def restore_activations(self, features: torch.Tensor) -> torch.Tensor:
        """Return a copy of `features` in the layer's shape, dtype and device."""
        return features.to(self.template, copy=True).reshape(-1, *self.template.shape[1:])

    def matches_outputs(
        self, features: np.ndarray, expected: torch.Tensor, size: int = 256
    ) -> bool:
        """Return whether the scores of `features` equal `expected`, up to rounding."""
        try:
            with use_eval_mode(self), torch.no_grad():
                starts = range(0, len(features), size)
                parts = [self(torch.tensor(features[start : start + size])) for start in starts]
            actual, values = as_array(torch.cat(parts)), as_array(expected)
        except Exception:  # The candidate misreads the network, whose code can raise anything.
            return False
        # A GPU may multiply float32 with a mantissa of 10 bits.
        epsilon = max(torch.finfo(expected.dtype).eps, 1e-5 if self.template.is_cpu else 1e-3)
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        tolerance = 1e-3 * np.ptp(finite, axis=0).max() + 4 * epsilon * np.abs(finite).max()
        return actual.shape == values.shape and np.allclose(actual, values, 0, tolerance, True)


class ChainHead(Head):
    """Applies the modules that ran after the layer in sequence, flattening for a linear one."""

    def __init__(self, template: torch.Tensor, modules: list[nn.Module]) -> None:
        super().__init__(template)
        self.chain = nn.ModuleList(modules)
        self.chain.training = False

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        values = self.restore_activations(features)
        for module in self.chain:
            first = next(part for part in module.modules() if not isinstance(part, nn.Sequential))
            is_flat = isinstance(first, nn.Linear) and values.shape[-1] != first.in_features
            values = module(values.flatten(1) if is_flat else values)
        return values.reshape(len(features), -1)


class HookHead(Head):
    """Runs the network on one sample, and replaces the layer's activation by the whole batch."""

    def __init__(
        self, template: torch.Tensor, network: Network, layer: Layer, call_count: int, key: Any
    ) -> None:
        super().__init__(template)
        self.module, self.network = network.module, network
        self.layer, self.call_count, self.key = layer, call_count, key

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        calls = iter(range(self.call_count - 1, -1, -1))

        def replace_activation(_: nn.Module, *values: Any) -> Any:
            if next(calls, 0):
                return None
            return _replace_first_tensor(values[-1], lambda: self.restore_activations(features))

        module = self.module.get_submodule(self.layer.path)
        register: Any = module.register_forward_hook
        register = module.register_forward_pre_hook if self.layer.is_input else register
        with register(replace_activation):
            scores = self.network.call_module(self.network.example)[self.key]
        return scores.reshape(len(features), -1)


def unwrap_module(module: nn.Module) -> nn.Module:
    """Remove `torch.compile` and data parallelism, under which hooks are skipped or repeated."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_module(module.module)
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            "A TorchScript module does not expose its layers. Pass the original module, or "
            '`feature_layer="input"`.'
        )
    inner = getattr(module, "_orig_mod", None)
    return module if inner is None else unwrap_module(inner)


def select_sample(batch: Batch, row: int) -> Batch:
    """Copy one sample of `batch`, so that the batch can be released."""
    return batch.map_inputs(
        lambda x: x[row : row + 1].detach().clone() if torch.is_tensor(x) else x[row : row + 1]
    )


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Flatten each sample, in float32 unless `tensor` is float64."""
    tensor = tensor.reshape(len(tensor), -1)
    return np.asarray(as_table(tensor if tensor.dtype == torch.float64 else tensor.float()))


def _get_hint(batch: Batch) -> str:
    return TEXT_HINT if isinstance(batch.inputs[0], list) else INPUT_HINT


def _list_tensors(value: Any) -> dict[Any, torch.Tensor]:
    if not isinstance(value, Mapping | tuple | list):
        return {None: value} if torch.is_tensor(value) else {}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {key: part for key, part in items if torch.is_tensor(part)}


def _replace_first_tensor(value: Any, make_tensor: Callable[[], torch.Tensor]) -> Any:
    key = next(iter(_list_tensors(value)))
    if isinstance(value, tuple):
        return (*value[:key], make_tensor(), *value[key + 1 :])
    if key is None:
        return make_tensor()
    value[key] = make_tensor()
    return value


def _restore_batch_axis(tensor: torch.Tensor, row_count: int) -> torch.Tensor:
    """Undo a `squeeze` of a batch of one sample."""
    is_squeezed = tensor.ndim == 0 or (row_count == 1 and len(tensor) > 1)
    return tensor[None] if is_squeezed else tensor


def _select_scored_tokens(
    activation: torch.Tensor, scores: torch.Tensor, outputs: dict[Any, torch.Tensor]
) -> torch.Tensor:
    """Keep one token per sample, if the network scores all tokens and returns that one's scores."""
    for output in outputs.values():
        if output.shape == scores.shape[::2]:
            is_returned, tokens = (scores == output[:, None]).all(2).max(1)
            if is_returned.all():
                return activation[torch.arange(len(tokens)), tokens]
    return activation
