"""A batch's way to the model: sampler -> workers -> decode, cache, augment -> device."""
