"""A model on the devices. Training, teachers, judges, `sample`, `score`, `eval` and `serve` all use it."""
