"""HTML reports on an encoder, a fit or a student: a verdict, followed by its evidence."""
