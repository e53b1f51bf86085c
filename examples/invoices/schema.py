"""What a bookkeeper wants to know of an invoice. The guide, docs/guide.md, uses this folder."""

import datetime
from typing import Literal

from pydantic import BaseModel, Field

from grammars import Verbatim


class Invoice(BaseModel):
    """A bill that a vendor has sent."""

    vendor: Verbatim = Field(description="The firm that sent it")
    date: datetime.date
    order: str | None = Field(pattern=r"^PO-\d{4}$", description="Our purchase order; null if none is given")
    total: float = Field(ge=0, description="The amount to pay")
    currency: Literal["EUR", "GBP", "USD"]


MaybeInvoice = Invoice | None
