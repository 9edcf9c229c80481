"""The operators of object detectors, against onnxruntime, and exported again."""

import numpy as np
import pytest

from tests.interop.onnx_import.building import checked_both_ways, model_of, normal


def boxes(count):
    return np.sort(abs(normal(1, count, 2, 2)) * 4, 2).reshape(1, count, 4)


@pytest.mark.parametrize("centres", [0, 1])
@pytest.mark.parametrize("settings", ["most, overlap, least", "most, overlap", "most"])
def test_boxes_are_chosen_and_then_pooled(centres, settings, tmp_path):
    text = f"""(float[1, k, 4] boxes, float[1, 3, k] scores, float[1, 2, h, w] x) =>
        (int64[] chosen, float[] y) {{
        chosen = NonMaxSuppression<center_point_box = {centres}>(boxes, scores, {settings})
        samples = Gather<axis = 1>(chosen, zero) places = Gather<axis = 1>(chosen, two)
        all = Gather(boxes, zero) kept = Gather(all, places)
        pooled = RoiAlign<output_height = 2, output_width = 3>(x, kept, samples)
        flat = Flatten(pooled) y = MatMul(flat, weight) }}"""
    numbers = {"most": [7], "overlap": np.float32([0.3]), "least": np.float32([0.2])}
    model = model_of(text, **numbers, zero=0, two=2, weight=(12, 2))
    examples = [(boxes(k), normal(1, 3, k), normal(1, 2, 9, 8)) for k in (40, 3)]
    nothing = examples[1][0], -abs(examples[1][1]), examples[1][2]
    checked_both_ways(model, tmp_path, *examples, nothing, tolerance=1e-4)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("ratio", "pixels"), [(0, "half_pixel"), (2, "output_half_pixel")])
def test_pooling_in_boxes_that_overhang(mode, ratio, pixels, tmp_path):
    text = f"""(float[n, 2, h, w] x, float[k, 4] boxes, int64[k] samples) => (float[] y) {{
        y = RoiAlign<output_height = 3, output_width = 2, spatial_scale = 0.5, mode = "{mode}",
            sampling_ratio = {ratio}, coordinate_transformation_mode = "{pixels}"
        >(x, boxes, samples) }}"""
    corners = normal(30, 2) * 8 + 4
    boxes = np.concatenate([corners, corners + abs(normal(30, 2, seed="size")) * 9], 1)
    example = normal(2, 2, 7, 9), boxes, np.arange(30) % 2
    checked_both_ways(model_of(text), tmp_path, example, tolerance=1e-4)


@pytest.mark.parametrize(
    "settings", ["sorted = 1", "sorted = 0", "axis = 0", "axis = -1, sorted = 0"]
)
def test_distinct_values(settings, tmp_path):
    text = f"""(float[n, m] x) => (float[] y, int64[] first, int64[] group, int64[] count) {{
        y, first, group, count = Unique<{settings}>(x) }}"""
    examples = [(normal(*shape) > 0) + np.float32(1) for shape in ((20, 3), (2, 9), (1, 1))]
    checked_both_ways(model_of(text), tmp_path, *examples)
