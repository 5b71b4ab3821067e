"""A report tells the result that its store was made for."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_swiss_roll

import armillary as arm
from armillary.views import report

RNG = np.random.default_rng(0)
GROUPS = np.arange(600) % 3
ROWS = pd.DataFrame(RNG.normal(size=(600, 3)) + 9 * np.eye(3)[GROUPS], columns=list("abc"))
ROWS = ROWS.assign(name=[f"G<{number}>" for number in range(600)], z=RNG.uniform(0, 2, 600))
FEATURES = {"features": list("abc")}


@pytest.fixture
def sections(tmp_path, monkeypatch):
    """Writes a report, and gives each section's caption and its table or plot, by title."""

    def write(placed, **options):
        def keep(template, parts, **values):
            found.update({part.title: part for part in parts})
            return page(
                template, parts=[part for part in parts if hasattr(part, "cells")], **values
            )

        found, page = {}, report.markup.page
        monkeypatch.setattr(report.markup, "page", keep)
        monkeypatch.setattr(report, "_figures", lambda atlas, color: [])  # the generic ones
        report.report(placed, tmp_path / "report.html", **options)
        assert not [title for title, part in found.items() if "Not drawn" in part.caption]
        assert "G<" not in (tmp_path / "report.html").read_text()
        return found

    return write


@pytest.fixture(scope="module")
def placed():
    return arm.SOM(grid=(5, 6), max_iter=4, **FEATURES).fit(ROWS).project(ROWS)


def table_of(listing):
    text = pd.DataFrame(listing.cells, columns=listing.names).to_csv(index=False)
    return pd.read_csv(io.StringIO(text))


def legend_of(figure):
    return [layer.label.strip() for layer in figure.view if layer.label]


def test_a_diagnosis_gives_its_scores_and_compares_its_layouts(sections):
    diagnosis = arm.diagnose(
        ROWS, {"first": ["a", "b"], "second": ["a", "z"]}, sweep=[5, 8], **FEATURES
    )
    found = sections(diagnosis.placed)
    shown = table_of(found["Trustworthiness and continuity"])
    assert_allclose(shown.trustworthiness, diagnosis.neighbourhoods.trustworthiness, rtol=1e-3)
    assert legend_of(found["The layouts compared"]) == ["first", "second"]
    assert found["The mesh"].view is not None


def test_an_isomap_gives_its_residual_variance(sections):
    roll = pd.DataFrame(make_swiss_roll(300, random_state=0)[0], columns=list("abc"))
    model = arm.Isomap(n_neighbors=8).fit(roll)
    shown = table_of(sections(model.project(roll))["Residual variance by dimension"])
    assert_allclose(
        shown["residual variance"], model.residual_variance_.residual_variance, rtol=1e-3
    )


def test_a_calibration_gives_its_coverage_and_its_bins(sections, placed):
    comparison = arm.compare(
        placed, placed, "z", bin_by="z", edges=[0, 0.7, 2], reference_where="a < 9"
    )
    found = sections(comparison.gold)
    assert f"{comparison.gold['gold'].values.mean():.1%} of the target" in found["Coverage"].caption
    shown = table_of(found["Tomographic bins"])
    assert shown[["lower edge", "upper edge"]].to_numpy().tolist() == [[0, 0.7], [0.7, 2]]
    assert shown["target rows"].tolist() == [(ROWS.z < 0.7).sum(), (ROWS.z >= 0.7).sum()]
    assert legend_of(found["n(z)"]) == ["bin 0: 0 to 0.7", "bin 1: 0.7 to 2"]


def test_a_hierarchy_shows_its_child_maps(sections):
    model = arm.Hierarchy(n_children=3, kind="ppca", **FEATURES).fit(ROWS)
    labels = [text.text for text in sections(model.project(ROWS))["The hierarchy"].view.texts]
    assert {"1 · 33%", "2 · 33%", "3 · 33%"} <= set(labels)


def test_clusters_list_their_members_and_all_their_terms(sections, placed):
    clustered = arm.cluster(placed, n_clusters=3)
    sets = {f"set {at}": ROWS.name[GROUPS == 0][at::10] for at in range(10)}
    found = sections(clustered, sets=sets | {"all": ROWS.name})
    members = ROWS.name.groupby(clustered["cluster"].values).agg(", ".join)
    assert found["Members"].cells == [[str(at), names] for at, names in members.items()]
    assert set(table_of(found["Enrichment"]).term) == set(sets)


def test_a_long_catalogue_lists_examples(sections, placed, monkeypatch):
    monkeypatch.setattr(report, "MAX_MEMBERS", 300)
    clustered = arm.cluster(placed, n_clusters=3)
    for cluster, names in sections(clustered)["Members"].cells:
        own = ROWS.name[clustered["cluster"].values == int(cluster)]
        assert own.isin(names.split(", ")).sum() == report.EXAMPLES
