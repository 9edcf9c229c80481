"""Rules for the ops of object detectors."""

from typing import Any

from mindlayers.interop._onnx_export.wires import Rules, Wire, rules_for


def _non_max_suppression(boxes: Wire, scores: Wire, limit: Wire, *thresholds: Wire) -> Wire:
    numbers = [limit.to("int64"), *(threshold.to("float32") for threshold in thresholds)]
    others = scores.to("float32"), *(number.reshape([1]) for number in numbers)
    return boxes.to("float32").op("NonMaxSuppression", *others, dtype="int64").shaped((None, 3))


def _roi_align(x: Wire, boxes: Wire, samples: Wire, **settings: Any) -> Wire:
    return x.op(
        "RoiAlign",
        boxes.to(x.dtype),
        samples.to("int64"),
        output_height=settings["output_size"][0],
        output_width=settings["output_size"][1],
        spatial_scale=float(settings["spatial_scale"]),
        sampling_ratio=settings["sampling_ratio"],
        coordinate_transformation_mode="half_pixel" if settings["aligned"] else "output_half_pixel",
        mode="avg" if settings["mode"] == "mean" else "max",
    )


RULES: Rules = rules_for({"non_max_suppression": _non_max_suppression, "roi_align": _roi_align})
