"""From tasks to a batch of rollouts with advantages. docs/architecture.md draws the way of a row.

`sampler` drives the engine, `mixer` chooses which source's group starts next, and `pools` decides in which
process a `host` plays and rewards it. `batches` gathers the finished groups.
"""
