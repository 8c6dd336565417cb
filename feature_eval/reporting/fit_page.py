from feature_eval.reporting.pages import REPORT, candidate_table, write_fit_page  # noqa  # SHIM
