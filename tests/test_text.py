from mtdetr.text import QUOTED_CHARACTERS, first_line, one_line


def test_an_error_is_quoted_on_one_short_line():
    error = RuntimeError("\n no  compiler\n" + "frame\n" * 100 + "the cause")
    assert first_line(error) == "no compiler"
    assert one_line(error).startswith("no compiler frame frame") and len(one_line(error)) == QUOTED_CHARACTERS
    assert one_line(error, end=True).endswith("frame the cause") and len(one_line(error, end=True)) == QUOTED_CHARACTERS
