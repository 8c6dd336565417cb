"""Speed, memory and accuracy, each beside a peer in the same run. See docs/measurements.md."""
