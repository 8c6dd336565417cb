"""The parts of `distill`: the lessons of a teacher, the student, and how it learns them."""
