"""`bench language`: the speed and the quality of the voice worker's language model."""
