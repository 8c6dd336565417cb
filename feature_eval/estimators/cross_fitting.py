from feature_eval.estimators.estimator import CrossFitted  # noqa: F401  # SHIM
