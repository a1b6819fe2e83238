"""Has a model write code tasks, whose drafts are run, reviewed and revised (report, section 4.2.1)."""
