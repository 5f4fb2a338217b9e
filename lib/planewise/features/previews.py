"""Previews: the text or the thumbnail that galleries and the explorer show for each sample."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from planewise.parallel import make_batch_slices
from planewise.tables import align_rows, as_table, get_library
from planewise.validation import InputError

THUMBNAIL_SIDE = 48  # Pixels.
CHANNEL_COUNTS = (1, 3, 4)  # A fourth channel is alpha, and is dropped.


def get_channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the channel axis of images of `shape`: 1 or 3, 0 if absent, or None for no images."""
    if len(shape) == 4:
        axes = [axis for axis in (1, 3) if shape[axis] in CHANNEL_COUNTS]
        return min(axes, key=lambda axis: shape[axis], default=None)
    return 0 if len(shape) == 3 else None


@dataclass
class ThumbnailBuilder:
    """Downscales batches of images, which may be normalized, to one array of 8-bit thumbnails.

    Each image is quantized in its own range, since the common range is known only at the end.
    """

    batches: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)

    def add_images(self, images: Any) -> None:
        """Downscale an array, or a tensor on its own device, by averaging areas."""
        import torch

        if (axis := get_channel_axis(tuple(images.shape))) is None:
            raise InputError(
                "samples must hold one text, or one image with 1, 3 or 4 channels, per sample; got "
                f"sample shape {tuple(images.shape[1:])}. Reshape a flat image to (height, width)."
            )
        is_byte = str(images.dtype).endswith("uint8")
        if not torch.is_tensor(images):
            images = torch.from_numpy(np.array(images, np.float32, order="C"))
        images = images.detach()
        images = (images.movedim(axis, 1) if axis else images[:, None])[:, :3].float()
        factor = min(1, THUMBNAIL_SIDE / max(images.shape[2:]))
        shape = [max(1, round(side * factor)) for side in images.shape[2:]]
        images = torch.nn.functional.interpolate(images, shape, mode="area").nan_to_num(0, 0, 0)
        images = images / 255 if is_byte else images
        low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
        levels = ((images - low) / (high - low).clamp(min=1e-30) * 255).round().byte()
        arrays = [each.movedim(1, 3).cpu().numpy() for each in (levels, low, high)]
        self.batches.append((arrays[0], arrays[1], arrays[2]))

    def build_thumbnails(self) -> np.ndarray:
        """Return shape (n, height, width, 1 or 3). Smaller images are centered on black."""
        shape = np.max([levels.shape[1:] for levels, _, _ in self.batches], axis=0)
        ranges = [np.broadcast_to(b[1:], (2, len(b[0]), 1, 1, shape[2])) for b in self.batches]
        values = np.concatenate(ranges, axis=1).reshape(-1, shape[2])
        black, white = np.zeros(1, np.float32), np.maximum(values.max(keepdims=True), 1)
        if values.min() < 0:  # A normalization shifts and scales each channel.
            black, white = values.min(axis=0), values.max(axis=0)
        thumbnails, start = np.zeros((len(values) // 2, *shape), np.uint8), 0
        for levels, low, high in self.batches:
            gain = (255 / np.maximum(white - black, 1e-30)).astype(np.float32)
            images = levels * (gain * (high - low) / 255) + gain * (low - black)
            count, height, width = levels.shape[:3]
            top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
            area = np.s_[start : start + count, top : top + height, left : left + width]
            thumbnails[area], start = np.rint(images.clip(0, 255)), start + count
        return thumbnails


def decode_tokens(X: Any) -> list[str]:
    """Rebuild the texts of a fast tokenizer's output from its tokens. Empty for any other `X`."""
    texts = []
    for encoding in X.encodings or [] if isinstance(X, Mapping) and hasattr(X, "encodings") else []:
        pieces, previous_end = [], 0
        columns = encoding.tokens, encoding.offsets, encoding.special_tokens_mask
        for token, (start, end), is_special in zip(*columns, strict=True):
            if not is_special:
                pieces.append(" " * (start != previous_end) + token.removeprefix("##"))
                previous_end = end
        texts.append(" ".join(re.sub("[Ġ▁]", " ", "".join(pieces)).split()))  # Markers of spaces.
    return texts


def as_previews(samples: Any, X: Any, sample_count: int) -> np.ndarray:
    """Convert `samples` to an object array of strings, or to thumbnails, in the order of `X`."""
    from PIL.Image import Image

    samples = [samples] if isinstance(samples, str | Image) else align_rows(samples, X, "samples")
    if get_library(samples) not in ("numpy", "torch"):
        samples = np.asarray(as_table(samples, "samples"), object)
    if not hasattr(samples, "__len__") or len(samples) != sample_count:
        raise InputError(f"samples must hold one text or image for each of {sample_count} samples.")
    builder = ThumbnailBuilder()
    shape: tuple[int, ...] = tuple(getattr(samples, "shape", []))
    if len(shape) == 2 and shape[1] == 1:
        samples = samples[:, 0]
    elif len(shape) > 1:
        for rows in make_batch_slices(shape[0], int(np.prod(shape[1:])), 1 << 22):
            builder.add_images(samples[rows])
        return builder.build_thumbnails()
    texts = []
    for sample in samples:
        sample = sample[0] if isinstance(sample, tuple) else sample  # A Dataset's (image, label).
        if isinstance(sample, Image):
            sample = np.asarray(sample if sample.mode in ("L", "I;16") else sample.convert("RGB"))
        if np.ndim(sample):
            builder.add_images((sample if hasattr(sample, "shape") else np.array(sample))[None])
        else:
            texts.append("" if pd.isna(sample) else str(sample))
    if texts and builder.batches:
        raise InputError("samples must hold only texts or only images.")
    return np.array(texts, object) if texts else builder.build_thumbnails()
