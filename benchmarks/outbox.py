"""What the outbox adds to a transaction that inserts one row and enqueues one job on Redis."""

import statistics
import time

from sqlalchemy import create_engine, text
from sqlalchemy.orm import sessionmaker

import unijob
from support.servers import PostgreSQL
from unijob.contrib.sqlalchemy import install


@unijob.job
def nothing(): ...


def measure(folder, redis_url):
    """The median time of a transaction in µs, with the outbox and without, in turns."""
    unijob.configure(f"rq+{redis_url}")
    with PostgreSQL(folder) as server:
        urls = {"SQLite": f"sqlite:///{folder}/app.db", "PostgreSQL": server.url.replace(":", "+psycopg:", 1)}
        return {name: _both_ways(create_engine(url)) for name, url in urls.items()}


def _both_ways(engine):
    makers, times = {way: sessionmaker(engine) for way in ("without", "with")}, {"without": [], "with": []}
    for way, maker in makers.items():
        install(maker, name=way, outbox=way == "with")
    with engine.begin() as connection:
        connection.execute(text("create table orders (n integer)"))
    for n in range(500):
        for way, maker in makers.items():
            began = time.perf_counter()
            with maker.begin() as session:
                session.execute(text("insert into orders values (:n)"), {"n": n})
                nothing.enqueue()
            times[way].append(time.perf_counter() - began)
    return {way: statistics.median(each) * 1e6 for way, each in times.items()}
