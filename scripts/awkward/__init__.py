"""Random awkward problems, and the cross-validation that judges the defaults on them."""
