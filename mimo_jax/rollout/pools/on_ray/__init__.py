"""The Ray back end. Only `cluster` can be imported without Ray installed."""
