"""The detector, what it predicts, and its weights on disk."""
