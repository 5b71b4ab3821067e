"""Classifiers beside 5-NN and gradient boosting, on public catalogues and simulated drop-outs."""

import sys
import time

import numpy as np
import pandas as pd
from benchmarks import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler, StandardScaler

import armillary as arm

BANDS = "UBVRIJK"
N_TRAINING, N_TEST = 6000, 20_000


def neighbours(scaler):
    return make_pipeline(SimpleImputer(strategy="median"), scaler, KNeighborsClassifier())


MODELS = {
    "nearest manifold": arm.PPSClassifier(rule="manifold"),
    "single PPS": arm.PPSClassifier(),
    "bagged": arm.PPSCommittee(),
    "stacked": arm.PPSCommittee(method="stacking"),
    "5-NN": neighbours(StandardScaler()),
    "5-NN, robust scale": neighbours(RobustScaler()),
    "gradient boosting": HistGradientBoostingClassifier(random_state=0),
}


def labelled_sets():
    sdss = pd.read_csv(datasets.public("survey/sdss_dr14_star_galaxy_qso.csv"))
    yield "SDSS", np.c_[-np.diff(sdss[list("ugriz")]), sdss.r], sdss["class"]
    atlas = pd.read_parquet(datasets.public("survey/vst_atlas_wise_classes.parquet"))
    yield "ATLAS", atlas.drop(columns="class"), atlas["class"]
    olive = pd.read_csv(datasets.public("classic/olive_oils.csv"))
    yield "olive", olive.drop(columns=["region", "area"]), olive["area"]
    oil = pd.read_csv(datasets.public("classic/oil_flow.csv"))
    yield "oil", oil.drop(columns="class"), oil["class"]


def report_accuracy(title, X, y):
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for name, model in MODELS.items():
        began = time.process_time()
        accuracy = cross_val_score(model, X, y, cv=folds, error_score="raise").mean()
        seconds = (time.process_time() - began) / 5
        print(f"{title}, {name}: {accuracy:.4f}, {seconds:.1f} s of CPU a fold", flush=True)


def report_dropouts():
    """Star, galaxy or quasar from seven magnitudes. Limits stand in the columns of errors."""
    sky = arm.simulate(rows=N_TRAINING + N_TEST).compute()
    sky = sky.isel(row=np.random.default_rng(0).permutation(N_TRAINING + N_TEST))
    mags, errors = (np.c_[*(sky[f"{kind}_{b}"] for b in BANDS)] for kind in ("mag", "magerr"))
    hidden, y = mags == 99, sky["class"].values
    bounds, gaps = np.where(hidden, errors, mags), np.where(hidden, np.nan, mags)
    errors = np.where(hidden, np.nanmedian(errors[~hidden]), errors)
    limits, committee = hidden.astype(np.int8), arm.PPSCommittee()
    trials = {
        "limits as values": (committee, bounds, {}),
        "limits as gaps": (committee, gaps, {}),
        "limits": (committee, bounds, {"limits": limits}),
        "errors, limits as gaps": (committee, gaps, {"errors": errors}),
        "errors and limits": (committee, bounds, {"errors": errors, "limits": limits}),
        "5-NN, limits as values": (MODELS["5-NN"], bounds, {}),
        "gradient boosting, limits as gaps": (MODELS["gradient boosting"], gaps, {}),
    }
    train, test = slice(N_TRAINING), slice(N_TRAINING, None)
    dropped = hidden[test].any(1)
    print(f"{dropped.mean():.0%} of the test rows are drop-outs")
    for name, (model, X, arrays) in trials.items():
        model.fit(X[train], y[train], **{key: a[train] for key, a in arrays.items()})
        odds = model.predict_proba(X[test], **{key: a[test] for key, a in arrays.items()})
        wrong = model.classes_[odds.argmax(1)] != y[test]
        loss = log_loss(y[test], np.asarray(odds / odds.sum(1, keepdims=True), float))
        print(
            f"{name}: {wrong[~dropped].mean():.1%} wrong among the detected, "
            f"{wrong[dropped].mean():.1%} among drop-outs; log loss {loss:.3f}",
            flush=True,
        )


def main():
    """Name sets, or "dropouts", to run only those."""
    for title, X, y in labelled_sets():
        if title in (sys.argv[1:] or [title]):
            report_accuracy(title, X, y)
    if "dropouts" in (sys.argv[1:] or ["dropouts"]):
        report_dropouts()


if __name__ == "__main__":
    main()
