"""torch's reduction family: for each its definition, its derivative and its public function."""
