"""The parts that models are built from, and the interface they share."""
