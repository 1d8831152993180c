"""A Redis client that gives up in time and never sends twice."""

import re
from urllib.parse import urlencode

import redis

from unijob.adapter import BackendURL
from unijob.errors import ConfigurationError
from unijob_brokers.owned import ANSWER_TIMEOUT, CONNECT_TIMEOUT

# These would change what replies look like, or repeat a send that may have arrived.
_OURS_TO_SET = {"decode_responses", "encoding", "retry", "retry_on_error", "retry_on_timeout"}


def connect(url: BackendURL) -> redis.Redis:
    """A client for the URL. It opens its connections when first used, and anew after a fork."""
    if not re.fullmatch(r"(/[0-9]*/?)?", url.path):
        raise ConfigurationError(f"{url} has no database number as its path; write it as {url.scheme}://host:6379/0")
    if refused := _OURS_TO_SET & url.query.keys():
        raise ConfigurationError(f"{url}: unijob sets {', '.join(sorted(refused))} itself; remove it from the URL.")
    # Celery's documents spell these values CERT_REQUIRED, CERT_OPTIONAL and CERT_NONE.
    query = {k: v.lower().removeprefix("cert_") if k == "ssl_cert_reqs" else v for k, v in url.query.items()}
    try:
        pool = redis.ConnectionPool.from_url(
            f"{url.broker}://{url.location.partition('?')[0]}?{urlencode(query)}",
            socket_connect_timeout=CONNECT_TIMEOUT,
            socket_timeout=ANSWER_TIMEOUT,
            socket_keepalive=True,
            max_connections=2**31,
        )
        pool.connection_class(**pool.connection_kwargs)  # finds a misspelt option, without connecting
    except (TypeError, ValueError, redis.RedisError) as error:
        raise ConfigurationError(f"{url} has an option that redis-py rejects: {url.scrub(str(error))}") from None
    return redis.Redis(connection_pool=pool)
