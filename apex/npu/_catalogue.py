"""Finds the installed operators by their headers."""

import difflib
import functools
import re

from apex import _backends

from ._operator import Operator
from ._signature import Signature, declarations, parse


@functools.cache
def _parameter_lists() -> dict[str, list[str]]:
    """Every declaration of each operator, from the first package that has one."""
    catalogue: dict[str, list[str]] = {}
    for folder in _backends.load("ascend").toolkit.header_folders():
        package: dict[str, list[str]] = {}
        for header in sorted(folder.rglob("aclnn_*.h")):
            for name, parameter_list in declarations(header.read_text("utf-8", errors="replace")):
                package.setdefault(name, []).append(parameter_list)
        catalogue = package | catalogue
    return catalogue


def _short_name(name: str) -> str:
    if not isinstance(name, str) or not (found := re.fullmatch(r"(?:aclnn)?(\w+)", name, re.ASCII)):
        raise ValueError(f"name is {name!r}, but must be an operator's, such as 'Abs' or 'aclnnAbs'")
    return found[1]


def operators() -> list[str]:
    """The names of the operators that have both a header and a library here."""
    launcher = _backends.load("ascend").extension._Launcher
    return sorted(name for name in _parameter_lists() if launcher(f"aclnn{name}").is_installed())


def signature(name: str) -> Signature:
    """An operator's parameters, as its header declares them. Print it to read them as C."""
    name, catalogue = _short_name(name), _parameter_lists()
    if name not in catalogue:
        similar = difflib.get_close_matches(name, catalogue)
        hint = f"Did you mean {' or '.join(similar)}? " if similar else ""
        folders = ", ".join(map(str, _backends.load("ascend").toolkit.header_folders()))
        raise LookupError(
            f"no header declares aclnn{name}. {hint}Without a header, pass operator() its signature. "
            f"Searched: {folders or 'nothing, since ASCEND_HOME_PATH is not set'}"
        )
    first, *others = (parse(name, text, from_header=True) for text in catalogue[name])
    for other in others:
        if [p.type for p in other.parameters] != [p.type for p in first.parameters]:
            raise LookupError(
                f"the headers declare both {first} and {other}. Pass operator() the right signature"
            )
    return first


_declared_signature = signature


@functools.lru_cache(maxsize=4096)
def operator(name: str, signature: str | None = None) -> Operator:
    """The operator aclnn<name>, as a function of its C parameters.

    `signature` takes the place of the header. It lists the parameters of aclnn<name>GetWorkspaceSize as C
    does, as in "const aclTensor* self, aclTensor* out". Nothing can check it against the library.
    """
    if signature is None:
        return Operator(_declared_signature(name))
    return Operator(parse(_short_name(name), signature, from_header=False))
