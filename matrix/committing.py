"""A producer for the chaos run. It enqueues inside transactions, rolls a quarter back, and is killed at any moment."""

import itertools
import os
import time

from sqlalchemy import create_engine, text
from sqlalchemy.orm import sessionmaker

from unijob._matrix import actions, jobs
from unijob.contrib.sqlalchemy import install

engine = create_engine(f"sqlite:///{actions.spec()['folder']}/orders.sqlite")
install(Session := sessionmaker(engine))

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
