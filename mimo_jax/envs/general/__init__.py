"""The General environment (report, section 4.2.2): a workspace of files, and mock software on SQLite."""
