"""Whether a step fits and what it sends, read from its compiled programs (docs/plan.md)."""
