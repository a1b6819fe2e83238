"""From a data file to a batch of rollouts with advantages. A row takes these steps, in this order:

1. Read: `data.readers.read_rows` reads the file's rows.
2. Task: `tasks.read_tasks` turns each row into a `Task`.
3. Tokens: `data.prompts.encode_tasks` renders and tokenizes its prompt.
4. Rollout: `host.Host.run` samples a group of completions, or of `agent_loop` episodes.
5. Reward: `rewards.apply_reward_functions`, or `rewards.apply_verdict` for an environment, gives each its
   reward. `penalties.detection` and `grading` may then lower it.
6. Advantage: `advantages.assign_advantages` sets the group's advantages, or rejects the group.
   `penalties.strategies` may then change them for single turns.
7. Batch: `batches.Collector.collect` gathers a step's groups, which `data.packing` packs into micro-batches.
8. Gradient: `training.step.Trainer.gradient` sums the micro-batches' gradients.

`sampler` drives the engine meanwhile, `mixer` chooses which source's group starts next, and `pools` decides
in which process steps 4 and 5 run.
"""
