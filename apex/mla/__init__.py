"""The first stage of DeepSeek's multi-head latent attention, for inference. See docs/mla.md."""

from apex.mla.cache import allocate_cache, read_cache
from apex.mla.functional import mla_preprocess
from apex.mla.module import MlaPreprocess
from apex.mla.weights import encode_descale, pack_nz, unpack_nz

__all__ = [
    "MlaPreprocess",
    "allocate_cache",
    "encode_descale",
    "mla_preprocess",
    "pack_nz",
    "read_cache",
    "unpack_nz",
]
