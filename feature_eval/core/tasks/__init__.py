"""The kinds of label: one class, several classes, or a number."""

from feature_eval.core.tasks.classification import Classification
from feature_eval.core.tasks.multilabel import Multilabel
from feature_eval.core.tasks.regression import Regression
from feature_eval.core.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Multilabel, Regression)
}
