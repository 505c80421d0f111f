"""What every operation is made from: the way of a call, argument checks, and the base classes."""
