from feature_eval.reporting.pages import comparison_table, write_student_page  # noqa  # SHIM
