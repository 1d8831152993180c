from uuid import uuid4

from celery import Celery

from hosts import BIN, attach, load_features, queue_name, settings
from unijob._matrix import actions
from unijob_celery import CeleryAdapter

given = settings()
on_redis = given["broker"].startswith("redis")

app = Celery("host", broker=given["broker"])
if given.get("own_queues"):
    app.conf.task_default_queue = queue_name("default")
if given.get("beside"):
    app.conf.result_backend = given["redis"]
if given["broker"].startswith("sqs") and given.get("short_redelivery"):
    app.conf.broker_transport_options = {"visibility_timeout": 3}
if given["broker"].startswith("sqs") and given.get("probe") == "zones":
    app.conf.broker_transport_options = {"wait_time_seconds": 1}  # a stopped worker's long poll would take the job
if on_redis and given.get("short_redelivery"):
    app.conf.broker_transport_options = {
        "visibility_timeout": 3,
        "unacked_restore_interval": 1,
        "unacked_restore_throttle": 1,
    }
app.conf.update(given.get("conf", {}))


@app.task(bind=True, shared=False)
def perform(task, action, mark, attempts):
    try:
        actions.perform(action, mark)
    except OSError as error:
        if attempts:
            raise task.retry(exc=error, max_retries=attempts - 1, countdown=0) from None
        raise


@app.task(shared=False)
async def perform_async(action, mark, attempts):
    await actions.perform_async(action, mark)


attach(lambda: CeleryAdapter(app, **given.get("adapter", {})))


def _celery_queue(queue):
    return app.conf.task_default_queue if queue == "default" else queue_name(queue)


def send(order):
    priority = order.priority if on_redis or order.priority is None else 9 - order.priority
    return (perform_async if order.coroutine else perform).apply_async(
        (order.action, order.mark, order.attempts),
        queue=_celery_queue(order.queue),
        priority=priority,
        countdown=order.delay,
        soft_time_limit=order.timeout,
        time_limit=order.timeout and order.timeout + 2,
    )


def command(queues, concurrency=1):
    worker = ["worker", "-c", str(max(concurrency, actions.threads())), "-n", f"{uuid4().hex}@%h"]
    names = ",".join(map(_celery_queue, queues))
    return [BIN / "celery", "-A", __name__, *worker, "-Q", names, *given.get("flags", [])]


def remains():
    with app.connection() as connection:
        channel = connection.default_channel
        held = on_redis and channel.client.hlen("unacked")
        if given["broker"].startswith("sqs"):
            url, count = channel._new_queue(_celery_queue("default")), "ApproximateNumberOfMessagesNotVisible"
            held = int(channel.sqs().get_queue_attributes(QueueUrl=url, AttributeNames=[count])["Attributes"][count])
        waiting = app.amqp.queues[_celery_queue("default")](channel).queue_declare().message_count
    return held + waiting, 0


load_features(__name__)
