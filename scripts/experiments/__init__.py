"""The paper's experiments by name. Each takes the keys of its TOML file and returns a `Report`."""

from .hybrid import hybrid_curves, hybrid_terms, unlabeled
from .mhc import mhc
from .newsgroups import newsgroups
from .shrinkage import binomial, multitask, normal_means

EXPERIMENTS = {
    experiment.__name__: experiment
    for experiment in (normal_means, binomial, hybrid_terms, hybrid_curves, unlabeled, multitask, mhc, newsgroups)
}
