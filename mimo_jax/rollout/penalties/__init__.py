"""The Penalty Module: rules find faults in rollouts, and strategies penalize them (report, section 6.1)."""
