"""Runs rollouts in this process or on Ray: the Harness Pool and the Payload Porter (report, section 6.2)."""
