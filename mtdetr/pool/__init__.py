"""Soft labels for many images, stored as Parquet, and the choice of what to annotate next."""
