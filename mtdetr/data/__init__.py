"""Label files, image decoding, augmentation and batching."""
