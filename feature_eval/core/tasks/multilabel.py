from feature_eval.core.tasks.kinds import Multilabel  # noqa: F401  # SHIM
