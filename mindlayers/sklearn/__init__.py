"""scikit-learn estimators whose fitted network is an ordinary model that takes raw rows."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        'mindlayers.sklearn needs scikit-learn: pip install "mindlayers[sklearn]"', name="sklearn"
    )

from mindlayers.sklearn._estimators import Classifier, Regressor

__all__ = ["Classifier", "Regressor"]


def __dir__() -> list[str]:
    return __all__
