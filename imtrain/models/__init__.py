"""Building models, loading their weights, and looking inside them."""
