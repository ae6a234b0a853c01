"""scikit-learn estimators: a linear model or a kernel machine whose strength is learned."""

from .estimators import RegularizedClassifier, RegularizedRegressor

__all__ = ["RegularizedClassifier", "RegularizedRegressor"]
