"""The literal loss of scvis, for autograd."""

import torch
from torch.distributions import Normal, StudentT, kl_divergence
from torch.nn import functional


def run_network(parameters, inputs):
    """Return the centers and standard deviations of an MLP of alternating weights and biases."""
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        outputs = inputs @ weight.T + bias
        inputs = functional.elu(outputs)
    center, raw_variance = outputs.chunk(2, dim=1)
    return center, functional.softplus(raw_variance).clamp(min=1e-6).sqrt()


def compute_tsne_cost(z, affinities, tail):
    """Return the mean cross-entropy between the smoothed `affinities` and those of `z`."""
    kernel = (1 + ((z[:, None] - z) ** 2).sum(dim=2) / tail) ** (-(tail + 1) / 2)
    smoothed = affinities + 0.1 / len(z)
    attraction = -(smoothed / smoothed.sum(dim=1, keepdim=True) * kernel.log()).sum()
    return (attraction + (kernel.sum(dim=1) - 1).log().sum()) / len(z)


def compute_loss(parameters, batch, affinities, step, tail, generator):
    """Return the loss whose gradients `scvis.compute_gradients` computes from these arguments."""
    (df, *decoder), encoder, width = parameters[:-8], parameters[-8:], batch.shape[1]
    mask = torch.ones(4, 32)
    mask[:2] = torch.empty(2, 32).bernoulli_(0.9, generator=generator) / 0.9
    mean, std = run_network([*encoder[:-2], encoder[-2] * mask, encoder[-1]], batch)
    z = mean + std * torch.randn(mean.shape, generator=generator)
    likelihood = StudentT(df.clamp(0.1, 10), *run_network(decoder, z)).log_prob(batch).sum(dim=1)
    divergence = kl_divergence(Normal(mean, std), Normal(0, 1)).sum(dim=1).mean()
    weighted = (likelihood * affinities.sum(dim=0).clamp(0.01, 2)).mean()
    elbo = weighted - divergence * max(0.1, width / step)
    return compute_tsne_cost(z, affinities, tail) * min(step, width) - elbo
