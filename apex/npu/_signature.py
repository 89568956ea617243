"""Reads operators' parameters from C declarations."""

import re
from dataclasses import dataclass

_COMMENT = re.compile(r"//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_DECLARATION = re.compile(r"\baclnnStatus\s+aclnn(\w+)GetWorkspaceSize\s*\(([^;{}]*)\)\s*;", re.ASCII)
_PARAMETER = re.compile(r"((?:\w+ |\* )+)([A-Za-z_]\w*)", re.ASCII)
_TYPE_WORDS = {"const", "char", "short", "int", "long", "signed", "unsigned", "float", "double", "bool"}
_OUTPUT_NAME = re.compile(r"(out|(?!gradOut)\w+Out|\w+Ref)(Optional)?")
# Where a header marks no output and the operator writes several, their places among its tensors.
_UNMARKED_OUTPUTS = {
    "ForeachNonFiniteCheckAndUnscale": slice(2),
    "GeluQuant": slice(-2, None),
    "GroupedDynamicMxQuant": slice(-2, None),
    "GroupedDynamicMxQuantV2": slice(-2, None),
    "GroupedQuantMax": slice(-2, None),
    "InplaceRReluWithNoise": slice(2),
    "ModulateBackward": slice(-3, None),
    "NsaCompressAttentionInfer": slice(-2, None),
    "QuantMax": slice(-2, None),
}
_PLAN_RESULTS = ["uint64_t*", "aclOpExecutor**"]


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # without `const`, as in "aclTensor*"
    const: bool

    def __str__(self) -> str:
        return f"{'const ' if self.const else ''}{self.type} {self.name}"


@dataclass(frozen=True)
class Signature:
    """The parameters of aclnn<name>GetWorkspaceSize, less the two that receive the plan."""

    name: str
    parameters: tuple[Parameter, ...]

    @property
    def outputs(self) -> list[str]:
        """The tensors that it writes. C does not say, so this goes by the habits of CANN's headers."""
        tensors = [p for p in self.parameters if p.type in ("aclTensor*", "aclTensorList*")]
        marked = [p for p in tensors if not p.const or _OUTPUT_NAME.fullmatch(p.name)]
        usual_place = slice(1) if self.name.startswith("Inplace") else slice(-1, None)
        return [p.name for p in marked or tensors[_UNMARKED_OUTPUTS.get(self.name, usual_place)]]

    def __str__(self) -> str:
        return f"aclnn{self.name}({', '.join(map(str, self.parameters))})"


def declarations(header: str) -> list[tuple[str, str]]:
    """The name and the unparsed parameter list of each operator that a header declares."""
    return _DECLARATION.findall(_COMMENT.sub(" ", header))


def _parse_parameter(operator: str, text: str) -> Parameter:
    found = _PARAMETER.fullmatch(" ".join(text.replace("*", " * ").split()))
    words = found[1].split() if found else []
    type_words = [word for word in words if word != "const"]
    if not found or not type_words or found[2] in _TYPE_WORDS:
        raise ValueError(
            f"aclnn{operator} has the parameter {text.strip()!r}, but each must be a type and a name"
        )
    const = "const" in words[: words.index("*") if "*" in words else None]
    return Parameter(found[2], " ".join(type_words).replace(" *", "*"), const)


def parse(name: str, parameter_list: str, *, from_header: bool) -> Signature:
    """Parse a C parameter list. One that a user wrote may leave out the last two."""
    parameters = [_parse_parameter(name, text) for text in _COMMENT.sub(" ", parameter_list).split(",")]
    if [parameter.type for parameter in parameters[-2:]] == _PLAN_RESULTS:
        del parameters[-2:]
    elif from_header:
        raise ValueError(f"aclnn{name}GetWorkspaceSize is declared without a workspace size and an executor")
    names = [parameter.name for parameter in parameters]
    if len(set(names)) < len(names):
        raise ValueError(f"aclnn{name} has two parameters of one name among {names}")
    return Signature(name, tuple(parameters))
