"""Conversion of one-channel frames for display."""

import numpy as np

from pipelines.report.frames import convert_to_rgb


def test_display_spans_the_valid_range():
    frames = np.float32([0, 299, 300, 302]).reshape(1, 1, 4, 1)
    assert convert_to_rgb(frames)[0, 0].tolist() == [[level] * 3 for level in (0, 48, 117, 255)]
    assert not convert_to_rgb(0 * frames).any()
