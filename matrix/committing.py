"""A producer for the chaos run. It enqueues inside transactions, rolls a quarter back, and is killed at any moment.

The run's flows are here too.
"""

import itertools
import os
import time

from sqlalchemy import create_engine, text
from sqlalchemy.orm import sessionmaker

import unijob
from unijob._matrix import actions, jobs
from unijob.contrib.sqlalchemy import install

engine = create_engine(f"sqlite:///{actions.spec()['folder']}/orders.sqlite")
install(Session := sessionmaker(engine))


@unijob.job
def doubles(n):
    time.sleep(0.02)
    return 2 * n


@unijob.job
def checks(number, values):
    actions.write(f"flow-{number} {'right' if values == [2 * number, [4, 12]] else 'wrong'}")


def send_a_flow(number):
    inner = unijob.group(doubles.prepare(2), unijob.chain(doubles.prepare(3), doubles.prepare(unijob.PREVIOUS)))
    unijob.chain(unijob.group(doubles.prepare(number), inner), checks.prepare(number, unijob.PREVIOUS)).enqueue()


if __name__ == "__main__":
    for number in itertools.count():
        with Session() as session:
            session.execute(text("create table if not exists orders (mark text)"))
            session.execute(
                text("insert into orders values (:mark)"), {"mark": (mark := f"order-{os.getpid()}-{number}")}
            )
            jobs.by_attempts[None].enqueue("note", mark)
            if number % 4:
                session.commit()
        if number % 8 == 7:  # in bursts, so that the kills land among the commits
            time.sleep(0.5)
