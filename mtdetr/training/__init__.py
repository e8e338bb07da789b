"""The supervised stage, the student-teacher stage, evaluation and the report."""
