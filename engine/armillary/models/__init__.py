"""The models, each with its maths and its estimator class."""

# The module of each public class. They are imported on first use, so that start-up stays fast.
MODULES = {
    "Autoencoder": "autoencoder",
    "GTM": "gtm",
    "Hierarchy": "hierarchy.hierarchy",
    "Isomap": "isomap.isomap",
    "LiftedMesh": "mesh",
    "MapRegressor": "regression.regressor",
    "MixturePPCA": "linear.mixture",
    "Model": "custom",
    "NEC": "nec.nec",
    "NeighborEmbedding": "embedding.embedding",
    "PCA": "linear.pca",
    "PPCA": "linear.pca",
    "PPS": "pps",
    "PPSClassifier": "classifiers.committee",
    "PPSCommittee": "classifiers.committee",
    "Reduced": "linear.reduced",
    "SOM": "som",
}
