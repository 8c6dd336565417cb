"""HTML reports: a verdict in words, then the evidence in pictures."""
