"""Running a saved classifier: streaming predictions to a CSV file, and exporting it in int8."""
