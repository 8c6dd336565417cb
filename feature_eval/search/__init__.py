"""The parts of `fit`: its candidates, its time budget, and the choice among them."""
