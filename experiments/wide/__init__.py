"""The wide benchmark: each feature through each interface (docs/development.md#the-wide-benchmark)."""
