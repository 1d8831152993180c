from unijob._admin.migrate import Migration
from unijob._admin.status import every_queue
from unijob._config.adapters import open_url
from unijob.adapter import Envelope


def elsewhere(site):
    return open_url(f"huey+sqlite:///{site.folder / 'other.db'}", site.options.get("queue_prefix"))


def waiting(adapter):
    """The envelopes on a backend, in its order. None stands for a native message."""
    found = []

    def note(each):
        found.append(None if callable(each.content) else Envelope.loads(each.content))

    adapter.sweep_waiting(every_queue(adapter), note, len)
    return found


def migrate(source, target, queues=None, **options):
    queues = queues or every_queue(source)
    migration = Migration(source, target, queues, **options)
    migration.run(source.counts(queues))
    return migration
