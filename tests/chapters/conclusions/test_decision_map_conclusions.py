from conclusions import check_conclusion


@check_conclusion("decision-map", "A map contradicts its classifier on some samples")
def test_some_samples_are_misdrawn(select):
    return select("first-map", "misdrawn").between(0.01, 0.2).all()


@check_conclusion("decision-map", "About half of the map is extrapolation")
def test_half_of_pixels_are_extrapolated(select):
    return select("first-map", "extrapolated").between(0.4, 0.6).all()
