from feature_eval.core.tasks.kinds import Classification  # noqa: F401  # SHIM
