"""A Wasserstein GAN with a gradient penalty learns to draw points on a ring.

The penalty is a function of the critic's gradient, so training it takes a gradient of a gradient.
"""

import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

BATCH, RADIUS = 128, 2.0
ml.seed(0)


def network(inputs: int, outputs: int) -> ml.Layer:
    hidden = [L.Linear(inputs, 64), L.LeakyReLU(0.2), L.Linear(64, 64), L.LeakyReLU(0.2)]
    return ml.Sequential([*hidden, L.Linear(64, outputs)])


generator, critic = network(4, 2), network(2, 1)
for_generator, for_critic = (ml.training.Adam(2e-3, betas=(0.5, 0.9)) for _ in range(2))


def real_points() -> ml.Tensor:
    angle = ops.random_uniform(BATCH, 0, 2 * np.pi)
    return ops.stack([ops.cos(angle), ops.sin(angle)], 1) * RADIUS


def fake_points() -> ml.Tensor:
    return generator(ops.random_normal((BATCH, 4)))


def critic_loss() -> ml.Tensor:
    real, fake = real_points(), ops.stop_gradient(fake_points())
    between = real + ops.random_uniform((BATCH, 1)) * (fake - real)
    with ml.Tape() as tape:  # inside the tape that `minimize` opens
        score = critic(tape.watch(between)).sum()
    steepness = ops.norm(tape.gradients(score, between)[between], axis=1)
    return critic(fake).mean() - critic(real).mean() + ((steepness - 1) ** 2).mean()


def distance_from_the_ring() -> float:
    return abs(ops.norm(fake_points(), axis=1) - RADIUS).mean().item()


print(f"Mean distance from the ring at first: {distance_from_the_ring():.2f}")
for _ in range(400):
    for _ in range(3):
        for_critic.minimize(critic_loss, critic)
    for_generator.minimize(lambda: -critic(fake_points()).mean(), generator)
print(f"Mean distance from the ring at last: {distance_from_the_ring():.2f}")
