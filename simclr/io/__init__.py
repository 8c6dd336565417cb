"""Files, the console and errors: what every other package builds on."""
