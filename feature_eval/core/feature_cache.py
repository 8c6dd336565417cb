from feature_eval.core.features import _VERSION, cache_key  # noqa: F401  # SHIM
