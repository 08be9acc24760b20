from makelm.errors import suggest


def test_the_refused_value_is_never_suggested():
    assert suggest("model", ["model", "other"]) == "Choose from: other."
    assert suggest(1, ["1"]) == "There is none to choose from."
    assert suggest("Model", ["model", "other"]) == "Did you mean 'model'?"
