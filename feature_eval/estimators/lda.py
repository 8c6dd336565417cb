from feature_eval.estimators.solvers import Lda  # noqa: F401  # SHIM
