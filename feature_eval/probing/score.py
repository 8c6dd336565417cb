from feature_eval.probing.job import score_saved  # noqa: F401  # SHIM
