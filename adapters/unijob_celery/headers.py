"""The headers that a host's own code adds to a message, such as a tenant, as apart from Celery's and the broker's."""

from collections.abc import Mapping
from typing import Any

PROPERTIES = "unijob_properties"
"""Among a job's headers, this entry holds what the host gave as properties of the message. It is sent as those."""

# A MessageDeduplicationId is not among them: SQS would drop the job's retry as a duplicate.
_KEPT_PROPERTIES = ("MessageGroupId", "message_attributes")

# The host's limits are not a job's, and the rest is written anew with each message.
_CELERYS_HEADERS = frozenset(
    {
        "argsrepr",
        "compression",
        "eta",
        "expires",
        "group",
        "group_index",
        "id",
        "ignore_result",
        "kwargsrepr",
        "lang",
        "origin",
        "parent_id",
        "redelivered",
        "replaced_task_nesting",
        "retries",
        "root_id",
        "shadow",
        "stamped_headers",
        "stamps",
        "task",
        "timelimit",
    }
)
# A task's request holds these beside the message's headers.
_REQUESTS_FIELDS = frozenset(
    {
        "args",
        "callbacks",
        "called_directly",
        "chain",
        "chord",
        "correlation_id",
        "delivery_info",
        "errbacks",
        "headers",
        "hostname",
        "is_eager",
        "kwargs",
        "logfile",
        "loglevel",
        "properties",
        "reply_to",
        "soft_time_limit",
        "taskset",
        "time_limit",
        "utc",
        "_children",
        "_protected",
    }
)
_NOT_THE_HOSTS = _CELERYS_HEADERS | _REQUESTS_FIELDS
_BROKERS_HEADERS = ("unijob-", "x-death", "x-first-death", "x-last-death", "x-delivery-count", "x-acquired-count")


def of_message(headers: Mapping[str, Any], properties: Mapping[str, Any]) -> dict[str, Any]:
    """Give the host's part of a message that is being sent, or that waits on the broker."""
    return _hosts_part(headers, properties, _CELERYS_HEADERS)


def of_request(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Give the host's part of a message that a worker has taken, from the fields of its request."""
    properties = fields.get("properties") or {}
    # In a task, Celery lists the host's headers in this field, unless the message has a header of that very name.
    listed = fields.get("headers", {})
    if listed is None:
        return _hosts_part({}, properties, _NOT_THE_HOSTS)
    found = _hosts_part(fields, properties, _NOT_THE_HOSTS)
    if isinstance(listed, dict) and not listed.keys() <= fields.keys():
        found["headers"] = listed
    return found


def _hosts_part(fields: Mapping[str, Any], properties: Mapping[str, Any], others: frozenset[str]) -> dict[str, Any]:
    found = {name: fields[name] for name in fields.keys() - others if not name.startswith(_BROKERS_HEADERS)}
    kept = {name: properties[name] for name in _KEPT_PROPERTIES if name in properties}
    if kept:
        found[PROPERTIES] = kept
    return found
