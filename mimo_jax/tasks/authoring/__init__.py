"""Code tasks that a model writes (report, section 4.2.1): its drafts are run, reviewed and sent back."""
