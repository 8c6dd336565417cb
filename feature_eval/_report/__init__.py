"""The report command: measure, then put the findings into words and pictures."""
