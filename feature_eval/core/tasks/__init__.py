"""The kinds of label: one class, several classes, or a number."""

from feature_eval.core.tasks.kinds import Classification, Multilabel, Regression
from feature_eval.core.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Multilabel, Regression)
}
