"""The cluster views of a card. Their sliders all move the scene's one cut."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import panel as pn

from armillary.analysis.clusters import tree_in
from armillary.models.nec.tree import MAX_SEEDS, ClusterTree
from armillary.views.explorer.choices import Choice
from armillary.views.explorer.session import Session
from armillary.views.explorer.widgets import control, when_changed
from armillary.views.plots import clusters
from armillary.views.render.view import View

USUAL_MOST = 40


def cluster_choices(session: Session) -> dict[str, Callable[[], Choice]]:
    if session.scene.atlas.model is None:
        return {}
    return {
        "Clusters": partial(_sliding, session, clusters.ClusterMap),
        "Dendrogram": partial(_sliding, session, clusters.Dendrogram),
        "Plateaus": partial(_sliding, session, clusters.Plateaus),
        "Cluster prototypes": partial(_prototypes, session),
        "Clusters against classes": partial(_sliding, session, clusters.Contingency),
    }


def _sliding(session: Session, view: Callable[[], View]) -> Choice:
    return Choice([_slider(session)], view)


def _prototypes(session: Session) -> Choice:
    bars = control(pn.widgets.Select, "bars", options=["deviation", "error"], width=None)
    return Choice([_slider(session), bars], lambda: clusters.Prototypes(bars.value))


def _slider(session: Session) -> Any:
    """It waits for the tree, which may first take a pass over the rows."""
    slider = control(
        pn.widgets.IntSlider, "cut", start=1, end=2, show_value=False, width=170, disabled=True
    )

    def follow(tree: ClusterTree, *_: Any) -> None:
        slider.value = tree.count(session.scene.n_clusters)

    def connect(tree: ClusterTree) -> None:
        def move(count: int) -> None:
            if count != tree.count(session.scene.n_clusters):
                session.scene = replace(session.scene, n_clusters=count)

        most = min(
            tree.most_clusters,
            max(USUAL_MOST, min(4 * tree.n_clusters, MAX_SEEDS), tree.n_clusters),
        )
        slider.param.update(end=max(most, 2), disabled=most < 2)
        follow(tree)
        when_changed(slider, move)
        session.param.watch(partial(follow, tree), "scene")

    session.attempt(partial(tree_in, session.scene.atlas), connect)
    return slider
