"""Visual tasks: SVG and HTML, to replicate a picture or to design one (report, section 4.2.3)."""
