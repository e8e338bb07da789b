import pickle

from mtdetr.errors import ImageError


def test_an_image_error_survives_the_way_back_from_a_worker():
    error = pickle.loads(pickle.dumps(ImageError("\x1b[2J.jpg", "it is damaged")))
    assert (error.source, error.reason) == ("\x1b[2J.jpg", "it is damaged")
    assert str(error) == r"Can't read the image \x1b[2J.jpg: it is damaged."
