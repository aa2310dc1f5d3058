"""The approximate join: short rows in lists propose candidates, and whole rows rank them."""
