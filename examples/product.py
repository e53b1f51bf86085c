"""A shop listing, written from a few notes about a product."""

from typing import Annotated

from pydantic import BaseModel, Field


class ProductInfo(BaseModel):
    product_name: str = Field(min_length=1, max_length=60)
    short_intro: str = Field(min_length=1, max_length=200, description="One sentence for the top of the listing")
    selling_points: list[Annotated[str, Field(min_length=1, max_length=100)]] = Field(
        min_length=3, max_length=5, description="Short phrases"
    )
    price_range: str = Field(pattern=r"^\d{1,7}-\d{1,7}$", description="Lowest and highest price, joined by a hyphen")
    sales_rank: str = Field(pattern=r"^(高|中|低)$", description="高 for high sales, 中 for medium, 低 for low")
    category: str = Field(min_length=1, max_length=40)
