"""Classifiers on real embeddings, TF-IDF and tables. scripts/prepare_data.py writes their files."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from torch.utils.data import DataLoader, TensorDataset

from torchreg.sklearn import RegularizedClassifier

from .datasets import Data, load, split
from .glm import fitted, logistic_cv, untuned
from .harness import Case, Contender, Contest, Options
from .linear import tuned_and_fixed

TRAINING_SHARE = 0.7
NEWTON_WEIGHTS = 300


def stratified(x: np.ndarray, y: np.ndarray, seed: int, classes: int | None, shots: int | None) -> tuple[Data, Data]:
    """Training and test rows of some classes drawn at random, with at most `shots` training rows of each."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.flatnonzero(np.isin(y, rng.permutation(y.max() + 1)[:classes])))
    labels = pd.Series(pd.factorize(y[rows], sort=True)[0])
    wanted = np.minimum(np.ceil(TRAINING_SHARE * labels.groupby(labels).transform("size")), shots or np.inf)
    chosen = (labels.groupby(labels).cumcount() < wanted).to_numpy()
    data = Data("softmax", x[rows], labels.to_numpy())
    data = data._replace(kind="logistic", y=data.y.astype(np.float32)) if data.outputs == 2 else data
    return data.rows(chosen), data.rows(~chosen)


def embeddings(
    name: str, folder: Path, seed: int, classes: int | None = None, shots: int | None = None
) -> tuple[Data, Data]:
    stored = np.load(folder / f"{name}.npz")
    return stratified(stored["x"], stored["y"], seed, classes, shots)


def tf_idf(
    name: str, folder: Path, seed: int, classes: int | None = None, shots: int | None = None
) -> tuple[Data, Data]:
    """Of words and word pairs that occur in two training texts. Cora comes as counts of words."""
    if name == "cora":
        stored = np.load(folder / "cora.npz")
        x, y, weigh = stored["x"], stored["y"], TfidfTransformer()
    else:
        texts = pd.read_csv(folder / f"{name}.csv.gz", keep_default_na=False)
        x, y, weigh = texts.text.to_numpy(), pd.factorize(texts.label)[0], TfidfVectorizer(ngram_range=(1, 2), min_df=2)
    train, test = stratified(x, y, seed, classes, shots)
    weigh.fit(train.x)
    return train._replace(x=weigh.transform(train.x).astype(float)), test._replace(x=weigh.transform(test.x))


def table(name: str, folder: Path, seed: int) -> tuple[Data, Data]:
    return split(load(folder, name), seed, TRAINING_SHARE)


Maker = Callable[[Path, int], tuple[Data, Data]]
# No constant of the package was chosen on the cases without a star.
JOBS: dict[str, dict[str, Maker]] = {
    "many classes, embeddings": {
        "Banking77, 77 classes *": partial(embeddings, "banking77_minilm"),
        "Banking77, 77 classes, 10 rows each *": partial(embeddings, "banking77_minilm", shots=10),
        "Banking77, 77 classes, 5 rows each": partial(embeddings, "banking77_minilm", shots=5),
        "Banking77, 20 classes, 50 rows each": partial(embeddings, "banking77_minilm", classes=20, shots=50),
        "Tate artists, 150 classes, 8 rows each": partial(embeddings, "tate_minilm", shots=8),
        "film genres, 10 classes, 300 rows each *": partial(embeddings, "film_genres_minilm", shots=300),
        "Fashion-MNIST, 10 classes *": partial(embeddings, "fashion_mnist_dinov2"),
        "Fashion-MNIST, 10 classes, 16 rows each": partial(embeddings, "fashion_mnist_dinov2", shots=16),
        "digit images, 10 classes": partial(embeddings, "digits_dinov2"),
    },
    "many classes, tables": {
        "digits, 10 classes *": partial(table, "digits"),
        "satimage, 6 classes *": partial(table, "satimage"),
        "news20_w100, 4 classes *": partial(table, "news20_w100"),
        "leaves, 32 classes": partial(table, "leaves"),
        "computing jobs, 4 classes": partial(table, "hpc_jobs"),
        "tissues, 7 classes": partial(table, "tissues"),
    },
    "TF-IDF": {
        "Banking77 TF-IDF, 40 classes, 50 rows each *": partial(tf_idf, "banking77", classes=40, shots=50),
        "film genres TF-IDF, 10 classes *": partial(tf_idf, "film_genres"),
        "Tate artists TF-IDF, 40 classes": partial(tf_idf, "tate", classes=40),
        "Cora TF-IDF, 7 classes": partial(tf_idf, "cora"),
        "food reviews TF-IDF, 2 classes": partial(tf_idf, "fine_foods"),
    },
    "two classes": {
        "food reviews, 2 classes *": partial(embeddings, "fine_foods_minilm"),
        "Banking77, 2 classes, 16 rows each": partial(embeddings, "banking77_minilm", classes=2, shots=16),
        "Fashion-MNIST, 2 classes": partial(embeddings, "fashion_mnist_dinov2", classes=2),
    },
}
ALSO_BY_OTHER_WAYS = "Banking77, 77 classes, 10 rows each *"


def peers(train: Data, test: Data) -> dict[str, Contender]:
    """Settings that cannot be the fastest at a size are left out, since they would take most of the run."""
    size = train.x.shape[1] * train.outputs
    settings = [("lbfgs", "float32"), ("newton-cg", "float32")]
    if size <= NEWTON_WEIGHTS:
        settings += [("lbfgs", "float64"), ("newton-cholesky", "float64")]
    return {
        f"LogisticRegressionCV {solver}, {dtype}": fitted(
            partial(logistic_cv, solver), train._replace(x=train.x.astype(dtype)), test
        )
        for solver, dtype in settings
    }


def contest(make: Maker, other_ways: bool, options: Options) -> Contest:
    train, test = make(options.data, options.seed)
    beside = {}
    if other_ways:
        loader = DataLoader(TensorDataset(torch.tensor(train.x), torch.tensor(train.y)), 128, shuffle=True)
        beside["a DataLoader"] = tuned_and_fixed(train, test, options, loader)[0]
        beside["the estimator"] = fitted(partial(RegularizedClassifier, device=options.device), train, test)
    return Contest(tuned_and_fixed(train, test, options)[0], peers(train, test), None, beside, untuned(train, test))


def cases(options: Options) -> Iterator[Case]:
    for job, makers in JOBS.items() if options.data else ():
        for name, make in makers.items():
            yield Case(name, "usual", partial(contest, make, name == ALSO_BY_OTHER_WAYS, options), job)
