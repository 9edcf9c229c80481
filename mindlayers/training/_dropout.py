"""Dropout at prediction, which is known as Monte Carlo dropout."""

from contextlib import AbstractContextManager

from mindlayers._context import scope


def keep_dropout() -> AbstractContextManager[None]:
    """A block in which dropout acts in `predict` and in plain calls, with new masks at each.

    That includes the dropout of attention and of recurrent layers. All else infers as usual: batch
    norm uses and keeps its running statistics, and no other noise is added. `mindlayers.seed` makes
    the masks repeat.

    >>> from mindlayers.layers import Dropout
    >>> with keep_dropout():
    ...     sorted(set(Dropout(0.5).predict([1.0] * 100).tolist()))
    [0.0, 2.0]
    """
    return scope.using(scope.keeps_dropout, True)
