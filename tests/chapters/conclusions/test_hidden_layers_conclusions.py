import pandas as pd

from conclusions import check_conclusion

NONLINEAR = ["mle", "twonn", "adaptive"]


def select_estimates(select):
    """Return the estimates of the layers and of the maps, with a column for each estimator."""
    names = ["pca", *NONLINEAR]
    layers = {name: select("hidden-layers", name, layer="penultimate") for name in names}
    return pd.DataFrame(layers), pd.DataFrame({name: select("hidden-maps", name) for name in names})


@check_conclusion("hidden-layers", "The map of a hidden layer is a surface too")
def test_nonlinear_estimates_of_maps_are_near_two(select):
    return (select_estimates(select)[1][NONLINEAR] - 2).abs().max(axis=None) < 0.25


@check_conclusion("hidden-layers", "a map has far fewer dimensions than its layer")
def test_maps_have_under_half_the_dimension_of_their_layer(select):
    layers, maps = (each.groupby("dataset").max() for each in select_estimates(select))
    return (maps < layers / 2).all(axis=None)


@check_conclusion("hidden-layers", "Local PCA gives higher estimates than the other estimators")
def test_pca_estimate_is_highest(select):
    means = pd.concat(select_estimates(select))
    return (means["pca"] > means[NONLINEAR].max(axis=1)).all()


@check_conclusion("hidden-layers", "The estimators disagree about the layers (*Data*) more than")
def test_estimators_disagree_more_on_layers_than_on_maps(select):
    layers, maps = (each.max(axis=1) / each.min(axis=1) for each in select_estimates(select))
    return layers.min() > maps.max()
