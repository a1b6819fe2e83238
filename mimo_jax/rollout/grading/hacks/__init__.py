"""Reward hacking in rollouts (report, section 4.2.6): what a policy did, and what is suspect in it."""
