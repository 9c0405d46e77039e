"""The comparisons that the rules and the guard share."""
