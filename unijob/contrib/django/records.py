"""Models as arguments: sent as their keys, and loaded afresh for each run."""

from typing import Any

from django.apps import apps
from django.db.models import Model

from unijob._wire.registered import register_type
from unijob.errors import RecordNotFound


def install() -> None:
    register_type(Model, "django", encode=_key_of, decode=_load, subclasses=True)


def _key_of(record: Any) -> list[object]:
    if record._state.adding:
        raise ValueError("it is not saved; save it first")
    if record.pk is None:
        raise ValueError("it has no key, as after delete(); pass the values that the job needs")
    return [record._meta.label_lower, record.pk, record._state.db]


def _load(data: list[Any]) -> Any:
    label, key, database = data
    model = apps.get_model(label)
    try:
        # A default manager may hide rows.
        return model._base_manager.using(database).get(pk=key)
    except model.DoesNotExist:
        raise RecordNotFound(f"{model.__name__} with the key {key!r} does not exist") from None
