"""A small shop's SQLite database, filled from a seed, on which untrusted queries can run."""

import sqlite3
import time
from contextlib import closing
from functools import cache
from itertools import count
from random import Random
from typing import Any

SCHEMA = """\
CREATE TABLE customers (id INTEGER, region TEXT);
CREATE TABLE products (id INTEGER, category TEXT, price INTEGER);
CREATE TABLE orders (id INTEGER, customer_id INTEGER, product_id INTEGER, quantity INTEGER, \
month INTEGER);"""
REGIONS = ["north", "south", "east", "west"]
CATEGORIES = ["books", "games", "garden", "tools", "toys"]

MAX_ROWS = 1000
MAX_STEPS = 2_000_000
MAX_SECONDS = 2.0
_MAX_VALUE_BYTES = 1000
_STEPS_BETWEEN_LOOKS = 1000
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE}
# Others can be slow within one step (printf), or differ from run to run (random).
_FUNCTIONS = (
    "abs avg coalesce count dense_rank group_concat ifnull iif instr lag lead length like lower "
    "max min nullif rank round row_number substr sum total trim upper"
)


def query(sql: str, seed: int) -> list[tuple[Any, ...]]:
    """The rows from one SELECT on a new copy of the data. Raises ValueError if it is refused."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(SCHEMA)
        for table, rows in _tables(seed).items():
            marks = ", ".join("?" * len(rows[0]))
            database.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)
        database.commit()
        _restrict(database)
        try:
            rows = database.execute(sql).fetchmany(MAX_ROWS + 1)
        except (sqlite3.Error, OverflowError, MemoryError) as error:
            cause = "the query takes too long" if str(error) == "interrupted" else str(error)
            raise ValueError(cause) from None
    if len(rows) > MAX_ROWS:
        raise ValueError(f"the result has over {MAX_ROWS} rows")
    return rows


def _restrict(database: sqlite3.Connection) -> None:
    # Processor time, so that a busy machine does not turn a right query into a wrong one.
    deadline, steps = time.thread_time() + MAX_SECONDS, count(0, _STEPS_BETWEEN_LOOKS)
    database.set_progress_handler(
        lambda: next(steps) > MAX_STEPS or time.thread_time() > deadline, _STEPS_BETWEEN_LOOKS
    )
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
    database.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, 4000)
    database.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, 30)
    database.setlimit(sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, 50)
    database.set_authorizer(_authorize)


def _authorize(action: int, _: str | None, name: str | None, *__: str | None) -> int:
    safe_call = action == sqlite3.SQLITE_FUNCTION and name in _FUNCTIONS.split()
    return sqlite3.SQLITE_OK if safe_call or action in _READING else sqlite3.SQLITE_DENY


@cache
def _tables(seed: int) -> dict[str, list[tuple[Any, ...]]]:
    random = Random(seed)
    pick, number = random.choice, random.randint
    customers, products, orders = number(25, 40), number(40, 60), number(250, 350)
    return {
        "customers": [(n, pick(REGIONS)) for n in range(1, customers + 1)],
        "products": [(n, pick(CATEGORIES), number(1, 20) * 5) for n in range(1, products + 1)],
        "orders": [
            (n, number(1, customers), number(1, products), number(1, 9), number(1, 12))
            for n in range(1, orders + 1)
        ],
    }
