"""A folder per kind of model, and `text`, the decoder that they share."""
