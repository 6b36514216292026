"""Makes one whole recording of a reference's ranks, so that the judge need not know of them."""
