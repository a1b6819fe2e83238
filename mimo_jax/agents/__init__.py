"""Agents: their tools, the mini-harnesses, and the dialogues that they hold with the policy."""
