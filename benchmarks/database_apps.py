"""The apps of the database benchmark. GUARD is off, on or watch, and DATABASE the URL."""

import os
import time
from typing import Annotated

import anyio
import flask
from fastapi import Depends, FastAPI
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from guardrail import Guardrail, WSGIGuardrail
from guardrail.sqlalchemy import watch

GUARD, URL = os.environ["GUARD"], os.environ["DATABASE"]
POOL = {"pool_size": 5, "max_overflow": 10}
engine = create_engine(URL.replace(":", "+psycopg:", 1), **POOL)
async_engine = create_async_engine(URL.replace(":", "+asyncpg:", 1), **POOL)
on_threads, on_the_loop, wsgi = FastAPI(), FastAPI(), flask.Flask(__name__)

if GUARD != "off":
    on_threads.add_middleware(Guardrail)
    on_the_loop.add_middleware(Guardrail)
    wsgi.wsgi_app = WSGIGuardrail(wsgi.wsgi_app)
if GUARD == "watch":
    watch(engine)
    watch(async_engine)


def get_session():
    with Session(engine) as session:
        yield session


async def get_async_session():
    async with AsyncSession(async_engine) as session:
        yield session


def add_routes(table):
    """A request first spends `after` seconds on something else."""
    count = text(f"SELECT count(*) FROM {table}")

    @on_threads.get(f"/{table}")
    def on_a_thread(session: Annotated[Session, Depends(get_session)], after: float = 0):
        time.sleep(after)
        return session.scalar(count)

    @on_the_loop.get(f"/{table}")
    async def in_a_task(
        session: Annotated[AsyncSession, Depends(get_async_session)], after: float = 0
    ):
        await anyio.sleep(after)
        return await session.scalar(count)

    @wsgi.get(f"/{table}", endpoint=table)
    def in_flask():
        time.sleep(float(flask.request.args.get("after", 0)))
        with Session(engine) as session:
            return str(session.scalar(count))


add_routes("reports")
add_routes("products")
