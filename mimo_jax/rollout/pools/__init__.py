"""Where rollouts run and where their payloads lie: the Harness Pool and the Payload Porter (section 6.2)."""
