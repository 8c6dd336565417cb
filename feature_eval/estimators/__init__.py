"""Estimators: the ways to fit a head on frozen features."""

from feature_eval.estimators.estimator import LinearEstimator
from feature_eval.estimators.lbfgs import Lbfgs
from feature_eval.estimators.lda import Lda
from feature_eval.estimators.sgd import Sgd

# The values of the setting `solver`.
SOLVERS: dict[str, type[LinearEstimator]] = {"lbfgs": Lbfgs, "sgd": Sgd, "lda": Lda}
