"""What each optimization level means, and which overrides it takes."""

from typing import Any, NamedTuple

import torch


class Options(NamedTuple):
    cast_model_type: torch.dtype | None
    patch_torch_functions: bool  # Apex's name; here it turns on autocast
    keep_batchnorm_fp32: bool
    master_weights: bool
    loss_scale: float | str


_LEVELS = {
    "O0": Options(torch.float32, False, False, False, 1.0),
    "O1": Options(None, True, False, False, "dynamic"),
    "O2": Options(torch.float16, False, True, True, "dynamic"),
    "O3": Options(torch.float16, False, False, False, 1.0),
}
_MODEL_TYPES = (None, torch.float16, torch.bfloat16, torch.float32)


def resolve(opt_level: str, **overrides: Any) -> Options:
    """The level's options, with each override that is not None."""
    if opt_level not in _LEVELS:
        raise RuntimeError(f"opt_level is {opt_level!r}, but must be the letter O and a digit from 0 to 3")
    given = {name: value for name, value in overrides.items() if value is not None}
    if given.get("cast_model_type") is False:
        given["cast_model_type"] = None
    if (keep := given.get("keep_batchnorm_fp32")) is not None:
        if str(keep) not in ("True", "False"):
            raise RuntimeError(f"keep_batchnorm_fp32 is {keep!r}, but must be True or False")
        given["keep_batchnorm_fp32"] = str(keep) == "True"
    if given.get("loss_scale", "dynamic") != "dynamic":
        given["loss_scale"] = scale = float(given["loss_scale"])
        if not 0 < scale < float("inf"):
            raise RuntimeError(f"loss_scale is {scale}, but must be positive or 'dynamic'")

    options = _LEVELS[opt_level]._replace(**given)
    if options.cast_model_type not in _MODEL_TYPES:
        raise RuntimeError(
            f"cast_model_type is {options.cast_model_type}, but must be float16, bfloat16 or float32"
        )
    if opt_level != "O1" and options.patch_torch_functions:
        raise RuntimeError(f"patch_torch_functions is for O1, but opt_level is {opt_level}")
    if opt_level == "O1":
        if options.cast_model_type not in (None, torch.float32):
            raise RuntimeError(
                f"cast_model_type is {options.cast_model_type}, but O1 keeps the model in float32"
            )
        for name in ("keep_batchnorm_fp32", "master_weights"):
            if name in given:
                raise RuntimeError(
                    f"{name} is {given[name]}, but must be None for O1, whose weights are float32"
                )
    return options
