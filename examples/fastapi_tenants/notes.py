"""Notes for several tenants, whose words a job counts after each note is committed.

uvicorn notes:app           # then POST {"text": "..."} to /notes, with an X-Tenant header
unijob worker -A notes -t 100   # up to 100 jobs at once, on one event loop and so with one engine
"""

import os
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header
from sqlalchemy import select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import unijob
from unijob.contrib import sqlalchemy as jobs_database

engine = create_async_engine(os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///notes.db"))
Session = async_sessionmaker(engine, expire_on_commit=False)
tenant: ContextVar[str] = ContextVar("tenant")

unijob.configure(os.environ.get("UNIJOB_URL") or "huey+sqlite:///jobs.db")
unijob.carry(tenant, required=True)
jobs_database.install(Session)


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    tenant: Mapped[str]
    text: Mapped[str]
    summary: Mapped[str | None]


@unijob.job(timeout=30)
async def summarise(note: Note) -> None:
    note.summary = f"{len(note.text.split())} words for {tenant.get()}"
    await jobs_database.async_session().commit()


async def choose_tenant(x_tenant: Annotated[str, Header()]) -> None:
    tenant.set(x_tenant)


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan, dependencies=[Depends(choose_tenant)])


@app.post("/notes", status_code=201)
async def add_note(text: Annotated[str, Body(embed=True)]) -> int:
    async with Session.begin() as session:
        session.add(note := Note(tenant=tenant.get(), text=text))
        await session.flush()
        await summarise.aenqueue(note)  # sent when this block commits
    return note.id


@app.get("/summaries")
async def summaries() -> list[str | None]:
    async with Session() as session:
        return list(await session.scalars(select(Note.summary).where(Note.tenant == tenant.get()).order_by(Note.id)))
