from feature_eval.prediction.predictor import GrowingCsv  # noqa: F401  # SHIM
