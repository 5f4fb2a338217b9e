from conclusions import check_conclusion


def select_by_ranking(select, metric):
    return select("debugging", metric).droplevel("dataset")


@check_conclusion("debugging", "The map finds wrong labels about as well as the loss")
def test_map_and_loss_have_similar_average_precision(select):
    precision = select_by_ranking(select, "average precision")
    return abs(precision["map"] - precision["loss"]) < 0.05 < precision["map"] - precision["chance"]


@check_conclusion("debugging", "The map leads slightly at each seed")
def test_map_has_higher_average_precision_than_loss(select):
    precision = select_by_ranking(select, "average precision")
    return precision["map"] > precision["loss"]


@check_conclusion("debugging", "The three informed rankings nearly tie")
def test_informed_rankings_have_similar_precision_and_accuracy(select):
    precision, accuracy = (
        select_by_ranking(select, metric)[["map", "loss", "margin"]]
        for metric in ("average precision", "accuracy after repair")
    )
    return precision.max() - precision.min() < 0.05 and accuracy.max() - accuracy.min() < 0.02


@check_conclusion("debugging", "Most systematic errors escape every ranking")
def test_systematic_recall_is_below_half(select):
    return select("debugging", "systematic found").max() < 0.5
