"""scikit-learn's way, to compare with."""

from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def pipeline():
    return make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cholesky", tol=1e-10))


def out_of_fold(model, features, labels, folds):
    split = PredefinedSplit(folds)
    return cross_val_predict(model, features, labels, cv=split, method="decision_function")


def estimate(variable, **labels):
    return variable.sel(bound="estimate", **labels).item()
