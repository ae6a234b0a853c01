"""The objective as numbers: flat parameters, the model's outputs, and one loss per example."""
