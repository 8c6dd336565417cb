"""What the labels are. All that follows from that lies in one Task."""

from feature_eval._tasks.calibration import Calibration
from feature_eval._tasks.classes import Classes
from feature_eval._tasks.multilabel import Multilabel
from feature_eval._tasks.numbers import Numbers
from feature_eval._tasks.task import Task, Units

__all__ = ["TASKS", "Calibration", "Classes", "Multilabel", "Numbers", "Task", "Units"]

TASKS: dict[str, type[Task]] = {kind.name: kind for kind in (Classes, Multilabel, Numbers)}
