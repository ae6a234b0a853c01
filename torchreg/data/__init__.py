"""From the data as users bring it to checked batches on the model's device."""
