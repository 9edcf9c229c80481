"""A network solves u'' + u = 0, with u(0) = 0 and u'(0) = 1, from the equation alone.

Its `forward` takes derivatives by the input, and `Trainer` then takes gradients of those.
"""

import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops


class Oscillator(ml.Layer, type="example.Oscillator"):
    """How far a solution is from the equation at each time, and from its two starting values."""

    solution: ml.Layer

    def forward(self, t: ml.Tensor) -> ml.Tensor:
        u, _, curvature = self.with_derivatives(t)
        start, speed, _ = self.with_derivatives(ops.zeros_like(t))
        return ops.concatenate([curvature + u, start, speed - 1], axis=1)

    def with_derivatives(self, t: ml.Tensor) -> tuple[ml.Tensor, ml.Tensor, ml.Tensor]:
        # Each output depends on its own time only, so the gradient of the sum has every slope.
        with ml.Tape() as outer:
            with ml.Tape() as inner:
                u = self.solution(inner.watch(outer.watch(t)))
                total = u.sum()
            slope = inner.gradients(total, t)[t]
            total = slope.sum()
        return u, slope, outer.gradients(total, t)[t]


ml.seed(0)
solution = ml.Sequential([L.Linear(1, 32), L.Tanh(), L.Linear(32, 32), L.Tanh(), L.Linear(32, 1)])
times = np.linspace(0, np.pi, 64, dtype=np.float32)[:, None]
trainer = ml.training.Trainer(Oscillator(solution), L.MSELoss(), ml.training.Adam(3e-3))
trainer.fit(times, np.zeros((64, 3), np.float32), epochs=300, batch_size=32)
print(f"Largest difference from sin(t): {abs(solution.predict(times) - np.sin(times)).max():.3f}")
