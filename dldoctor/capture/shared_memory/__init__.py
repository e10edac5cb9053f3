"""Memory that an iterator's workers share with the training process."""
