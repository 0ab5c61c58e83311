"""What a step is made of: the objective, optimizers, averaged weights, precision and compiling."""
