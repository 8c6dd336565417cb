"""The kinds of label: one class, several classes, or a number."""

from feature_eval._tasks.classification import Classification
from feature_eval._tasks.multilabel import Multilabel
from feature_eval._tasks.regression import Regression
from feature_eval._tasks.task import Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Multilabel, Regression)
}
