from mimo_jax.losses import policy


def policy_examples(samples, weights, version=0, **replay):
    """Of a whole batch."""
    groups = (policy.policy_examples(s, place, weights, version, **replay) for place, s in enumerate(samples))
    return [example for group in groups for example in group]
