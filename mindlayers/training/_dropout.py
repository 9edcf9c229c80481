"""Dropout at prediction, which is known as Monte Carlo dropout."""

from contextlib import AbstractContextManager

from mindlayers._context import scope


def keep_dropout() -> AbstractContextManager[None]:
    """Keep dropout on inside this `with` block, even in `predict`. Each call draws new masks.

    That includes the dropout of attention and of recurrent layers. Nothing else changes: batch
    norm uses and keeps its running statistics, and no other noise is added. `mindlayers.seed` makes
    the masks repeat.

    >>> from mindlayers.layers import Dropout
    >>> with keep_dropout():
    ...     sorted(set(Dropout(0.5).predict([1.0] * 100).tolist()))
    [0.0, 2.0]
    """
    return scope.using(scope.keeps_dropout, True)
