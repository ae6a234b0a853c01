"""The estimators of Liang, Bach, Bouchard and Jordan, which expand the risk around the unregularized fit."""
