"""The network path: stochastic training, with the strength corrected from a sample of examples as it goes."""
