"""The exact join on the CPU: a quick filter proposes, and the canonical routine decides."""
