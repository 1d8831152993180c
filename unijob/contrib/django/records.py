"""Django's values as arguments. A model is sent as its key, and loaded afresh for each run."""

from operator import attrgetter
from typing import Any

from django.apps import apps
from django.db.models import Choices, Model
from django.utils.functional import Promise
from django.utils.safestring import SafeString

from unijob._runtime import runtime
from unijob._serialization.registered import Types, register_type
from unijob.errors import RecordNotFound


def install() -> None:
    register_type(Model, "django", encode=_key_of, decode=_load, subclasses=True)
    runtime[Types].plain.update({Choices: attrgetter("value"), SafeString: str.__str__, Promise: str})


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
        raise RecordNotFound(f"the {model.__name__} that the job was given does not exist") from None
