"""Building, cleaning and auditing task sets (report, sections 4.2.1 and 4.2.6)."""
