"""The same through unijob, attached to the direct side's app and run by the same stock worker."""

import direct
import unijob
import work

if direct.backend == "celery":
    from unijob_celery import CeleryAdapter

    adapter = CeleryAdapter(app := direct.app)
elif direct.backend == "rq":
    from unijob_rq import RQAdapter

    REDIS_URL = direct.url
    adapter = RQAdapter(direct.Redis.from_url(direct.url))
elif direct.backend == "dramatiq":
    from unijob_dramatiq import DramatiqAdapter

    adapter = DramatiqAdapter(direct.dramatiq.get_broker())
else:
    from unijob_huey import HueyAdapter

    adapter = HueyAdapter(huey := direct.huey)

unijob.configure(adapter, store=work.SPEC.get("store"))
small = unijob.job(
    work.small, queue=direct.name if direct.backend in ("rq", "dramatiq") else "default", **work.options()
)
send = small.enqueue
command = [word.replace("direct", "attaching") if isinstance(word, str) else word for word in direct.command]


def send_all(count):
    unijob.enqueue_all(small.prepare(n, 1) for n in range(count))
