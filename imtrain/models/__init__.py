"""Building models, loading their weights, and inspecting their structure."""
