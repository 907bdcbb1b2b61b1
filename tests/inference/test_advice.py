from sam_peft.inference.advice import scale_advice


def test_photos_from_two_heights_get_two_suggestions():
    many, few = scale_advice({"a": 2.1, "b": None, "c": 0.5, "d": 1.9, "e": 2.0})
    assert "3 of 5" in many and many.endswith("--scale 2")
    assert "1 of 5 images, such as c" in few and few.endswith("--scale 0.5")
    assert scale_advice({"a": None}) == []
