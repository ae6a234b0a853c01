# One tuned fit by glmnet or mgcv, for likelihoods.py: Rscript likelihood_peers.R KIND FOLDER.
# It reads x, y and new from the folder, and writes the seconds that the fit took and then its predictions.
arguments <- commandArgs(TRUE)
read <- function(name) as.matrix(read.table(file.path(arguments[2], name)))
X <- read("x"); y <- read("y"); new <- list(X = read("new")); ridge <- list(diag(ncol(X)))
# With several formulas mgcv takes no paraPen. A random effect of each column, times its values, is the same penalty.
columns <- function(X) structure(factor(col(X)), dim = dim(X))
C <- columns(X); new$C <- columns(new$X)
if (arguments[1] == "cox") suppressMessages({library(glmnet); library(survival)}) else suppressMessages(library(mgcv))
set.seed(0)
seconds <- system.time(fit <- switch(arguments[1],
  cox = cv.glmnet(X, Surv(y[, 1], y[, 2]), family = "cox", alpha = 0, standardize = FALSE),
  ordinal = gam(I(y[, 1] + 1) ~ X, family = ocat(R = max(y) + 1), paraPen = list(X = ridge), method = "REML"),
  gaussian = gam(list(y[, 1] ~ s(C, by = X, bs = "re"), ~ s(C, by = X, bs = "re")), family = gaulss())
))[["elapsed"]]
predicted <- if (arguments[1] == "cox") predict(fit, new$X, s = "lambda.min") else predict(fit, new, type = "response")
write(c(seconds, t(predicted)), file.path(arguments[2], "predicted"), ncolumns = 1)
