import asyncio

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

import unijob
from unijob.contrib.sqlalchemy import async_session, install, session
from unijob.errors import NoCurrentJob


def test_a_job_that_is_called_plainly_has_a_session_for_that_call(own_hooks):
    install(sessionmaker(create_engine("sqlite://")), outbox=False)
    inner = unijob.job(session, name="inner")

    @unijob.job(name="outer")
    def outer():
        assert inner() is session()
        assert session().scalar(text("select 1")) == 1
        return session()

    assert not outer().in_transaction()
    with pytest.raises(NoCurrentJob):
        session()


def test_so_has_an_async_one(own_hooks):
    install(async_sessionmaker(engine := create_async_engine("sqlite+aiosqlite://")), outbox=False)

    @unijob.job(name="selects")
    async def selects():
        assert await async_session().scalar(text("select 1")) == 1
        return async_session()

    async def main():
        assert not (await selects()).in_transaction()
        await engine.dispose()

    asyncio.run(main())
