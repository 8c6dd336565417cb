from feature_eval.core.tasks.metrics import PerSampleScores, accuracy_interval, paired_gap  # noqa: F401  # SHIM
