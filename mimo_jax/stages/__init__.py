"""The stages of a recipe, from the audio tokenizer to MOPD2.

A stage's file holds its config section, a `Stage` that declares what it needs and which loss it trains, and
a `Feed` that supplies each step's examples. To add one, write such a file and list it in `table.py`.
The loop, in `training`, does the rest.
"""
