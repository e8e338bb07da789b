"""A pool in the FiftyOne App, and people's corrections on their way home."""
