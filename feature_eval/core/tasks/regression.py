from feature_eval.core.tasks.kinds import Regression  # noqa: F401  # SHIM
