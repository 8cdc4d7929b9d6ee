"""Functions that wait after paid calls. Recordings name their classes.

Release 0.2 runs this file on Python 3.11 to record them, so it uses no later syntax.
"""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel, Field
from samples import Answer, ask, note
from typing_extensions import TypedDict

from agentfn import (
    Context,
    create_agent_function,
    llm,
    needs_approval,
    pipeline,
    request_input,
    sleep,
    step,
)

T = TypeVar("T")


class Size(StrEnum):
    SMALL = "small"


class Position(NamedTuple):
    row: int
    column: int = 0


class Supplier(TypedDict):
    """A docstring.

    Python 3.13 began to remove the indentation of this line, and the schema is part of a key.
    """

    name: str


@dataclass
class Parcel:
    size: Size
    position: Position
    tags: set[str] = field(default_factory=set)


class Page(BaseModel, Generic[T]):  # noqa: UP046
    items: list[T]


class Quote(BaseModel):
    """A price.

    It has a second paragraph.
    """

    price: Decimal = Field(gt=0)
    currency: Literal["EUR", "USD"] | None
    supplier: Supplier
    parcels: Page[Parcel]


class Reservation(BaseModel):
    quote: Quote
    at: datetime
    file: Path
    link: AnyUrl
    host: IPv4Address
    counts: Counter[str]


@step
def reserve(ctx: Context, quote: Quote) -> Reservation:
    note.function(ctx, "reserved")
    at = datetime(2027, 1, 5, 9, tzinfo=ZoneInfo("Europe/Berlin"))
    link, counts = "https://example.com/a", Counter(bolt=2)
    return Reservation(quote=quote, at=at, file="in/a", link=link, host="127.0.0.1", counts=counts)


@needs_approval
def pay(ctx: Context, quote: Quote) -> str:
    """Pay for a quote.

    Args:
        quote: What to pay for.
    """
    note.function(ctx, "paid")
    return f"Paid {quote.price}."


buyer = create_agent_function("buyer", "Buy it.", [pay], output=Answer)


@pipeline
def purchase(wait: Literal["approval", "input", "sleep"], parcel: Parcel) -> list[str]:
    """Make three model calls and a step, wait, and make one more model call."""
    reservation = reserve(llm.complete("Quote.", output=Quote))
    answer = ask(text=str(reservation.at)).unwrap()
    if wait == "approval":
        pay(reservation.quote)
    elif wait == "input":
        request_input("parcel", payload=reservation, output=Parcel)
    else:
        sleep(60)
    return [repr(parcel), repr(reservation), answer.answer, llm.complete("Summarize.")]
