"""django.tasks has no cancel, rate or flow, and django-tasks-db never looks for a killed worker's task."""


def timer():
    return {"seconds": None}


def default_limit():
    return None
