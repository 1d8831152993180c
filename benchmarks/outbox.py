"""What the outbox adds to a transaction that inserts one row and enqueues one job on Redis, and how it grows."""

import statistics
import time

from sqlalchemy import create_engine, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

import unijob
from costs import Cost
from support.servers import PostgreSQL
from unijob.contrib.sqlalchemy import install


@unijob.job
def nothing(): ...


class Base(DeclarativeBase): ...


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)


def costs(bench):
    unijob.configure(f"rq+{bench.redis.url}")
    engine = create_engine(f"sqlite:///{bench.folder}/growth.db")
    Base.metadata.create_all(engine)
    install(maker := sessionmaker(engine))
    _add_and_enqueue(maker, 10)  # it connects, and compiles the statements
    base, other = ((f"{count:,}", _add_and_enqueue(maker, count)) for count in (bench.size(1000), bench.size(10_000)))
    yield Cost("SQLAlchemy's `add` and `enqueue` in one transaction", "ms of CPU", base, other)


def _add_and_enqueue(maker, count):
    began = time.process_time()
    with maker() as session:  # without `begin()`, so that each enqueue has to ask whether there are writes
        for _ in range(count):
            session.add(Item())
            nothing.enqueue()
        session.commit()
    return (time.process_time() - began) * 1e3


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
