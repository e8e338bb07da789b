"""A pool in the FiftyOne App."""
