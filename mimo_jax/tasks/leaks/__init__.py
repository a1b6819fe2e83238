"""The ways in which a task's workspace can give its solution away (report, section 4.2.6)."""
