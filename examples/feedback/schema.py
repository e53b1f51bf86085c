"""What a shop wants to know of a customer's message."""

from typing import Literal

from pydantic import BaseModel, Field


class Feedback(BaseModel):
    product: str | None = Field(max_length=40, description="The product, in the message's words; null if none is named")
    sentiment: Literal["positive", "negative", "neutral"]
    stars: int | None = Field(ge=1, le=5, description="The rating that the customer gives; null if there is none")
    wants_refund: bool
