"""Generative likelihoods as regularizers, and the classifiers that are also generative models."""
