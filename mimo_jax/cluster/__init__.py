"""Several processes as one run: process 0 decides, and the others repeat its calls (docs/launch.md)."""
