"""Between a sidecar's YAML document, in any of its dialects, and the fields of `Sidecar`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from nla_megatron.data.hub import split_revision
from nla_megatron.data.sidecar import LAYER_FIELD, Sidecar
from nla_megatron.errors import InputError
from nla_megatron.injection.sites import Marker

FORMAT_VERSION = 1
OURS = "nla_megatron"

_SCHEMA_VERSIONS = {"dataset": 1, "model": 2}
_KINDS = {"nla_dataset": "dataset", "nla_model": "model"}
_ROLES = {"av": "av", "actor": "av", "ar": "ar", "critic": "ar"}
_STAGE_ROLES = {"av_sft": "av", "rl": "av", "ar_sft": "ar"}
_MARKER_KEYS = ("injection_token_id", "injection_left_neighbor_id", "injection_right_neighbor_id")
_LAYER_KEYS = (
    "extraction.layer_index",
    "extraction.layer",
    "extraction_layer_index",
    "critic.extraction_layer_index",
    "critic.num_hidden_layers",
    "ar.num_hidden_layers",
)
# The reference implementation's dataset reader requires these in `extraction`, and takes no others.
_CORPUS_DEFAULTS = {"norm": "none", "corpus": "", "corpus_slice": {}, "positions_per_doc": 0}
_OUR_KEYS = (
    "format_version",
    "mode",
    "inject_layer",
    "fve_baseline",
    "injection_scale",
    "mse_scale",
    "base_revision",
    "special_tokens",
    "thinking",
    "shows_whitespace",
)
_INTERPRETED = {
    *("kind", "schema_version", "role", "stage", "d_model", "row_count", "base_checkpoint", OURS),
    *("extraction", "extraction_layer_index", "critic", "ar", "tokens", "prompt_templates"),
}


def parse_scale(value: object, d_model: int | None) -> float | None:
    """Resolve a number, a numeric string or `sqrt_d_model`. None, `raw` and `none` give None."""
    text = str(value).strip().lower()
    if text in ("none", "null", "raw"):
        return None
    if text == "sqrt_d_model":
        if d_model is None:
            raise InputError("the scale sqrt_d_model needs d_model, which is not recorded.")
        return math.sqrt(d_model)
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not 0 < scale < math.inf:
        raise InputError(f"{value!r} is not a scale. Give a positive number, sqrt_d_model or raw.")
    return scale


def from_document(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Sidecar` that a parsed YAML file holds."""

    def read(parse: Callable[[Any], Any], *keys: str) -> Any:
        return _agreed(document, parse, keys)

    if (version := read(_whole, f"{OURS}.format_version") or 0) > FORMAT_VERSION:
        raise InputError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade nla-megatron."
        )
    if unknown := [key for key in _section(document, OURS) if key not in _OUR_KEYS]:
        raise InputError(f"{OURS}.{unknown[0]} is not one of {', '.join(_OUR_KEYS)}.")
    if not _INTERPRETED & document.keys():
        raise InputError("it has none of a sidecar's keys (kind, extraction, tokens).")

    d_model = read(_positive, "d_model", "extraction.d_model")
    stage = read(_text, "stage")
    ids = {key: read(_whole, f"tokens.{key}") for key in _MARKER_KEYS}
    if 0 < len(missing := [key for key in ids if ids[key] is None]) < len(ids):
        raise InputError(
            f"tokens.{missing[0]} is missing. A marker needs its id and both neighbours'."
        )

    def scale(name: str) -> tuple[float | None, bool]:
        sections = [s for s in ("extraction", OURS) if name in _section(document, s)]
        keys = [f"{section}.{name}" for section in sections]
        return read(lambda value: parse_scale(value, d_model), *keys), bool(keys)

    injection_scale, scale_is_set = scale("injection_scale")
    mse_scale, mse_is_set = scale("mse_scale")
    base = read(_text, "extraction.base_model") or read(_text, "base_checkpoint")
    revision = read(_text, f"{OURS}.base_revision")
    extraction = _section(document, "extraction")
    provenance = {key: value for key, value in document.items() if key not in _INTERPRETED}
    provenance |= {key: extraction[key] for key in _CORPUS_DEFAULTS if key in extraction}
    av_template = read(_text, "prompt_templates.av", "prompt_templates.actor")
    ar_template = read(_text, "prompt_templates.ar", "prompt_templates.critic")
    names_layer = LAYER_FIELD.search(f"{av_template} {ar_template}")
    layers = read(_ids, "extraction.layers") if names_layer else None
    return {
        "kind": read(_one_of(_KINDS), "kind"),
        "role": read(_one_of(_ROLES), "role") or _STAGE_ROLES.get(stage),
        "stage": stage,
        "d_model": d_model,
        "extract_layer": None if layers else read(_whole, *_LAYER_KEYS),
        "layers": tuple(sorted(layers)) if layers else None,
        "injection_scale": injection_scale,
        "scale_is_set": scale_is_set,
        "mse_scale": mse_scale if mse_is_set or d_model is None else math.sqrt(d_model),
        "mse_is_raw": mse_is_set and mse_scale is None,
        "marker": None if missing else Marker(*ids.values()),
        "injection_char": read(_text, "tokens.injection_char"),
        "critic_suffix_ids": read(_ids, "tokens.critic_suffix_ids"),
        "av_template": av_template,
        "ar_template": ar_template,
        "base_model": f"{base}@{revision}" if base and revision else base,
        "mode": read(_one_of({"replace": "replace", "add": "add"}), f"{OURS}.mode"),
        "inject_layer": read(_whole, f"{OURS}.inject_layer"),
        "fve_baseline": read(_number, f"{OURS}.fve_baseline"),
        "row_count": read(_whole, "row_count"),
        "provenance": provenance or None,
        "special_tokens": read(_yes_or_no, f"{OURS}.special_tokens"),
        "thinking": read(_yes_or_no, f"{OURS}.thinking"),
        "shows_whitespace": read(_yes_or_no, f"{OURS}.shows_whitespace"),
    }


def to_document(sidecar: Sidecar, kind: str, name: str) -> dict[str, Any]:
    """Return the YAML document of a sidecar of this `kind`, for the file or folder `name`."""
    provenance = dict(sidecar.provenance or {})
    corpus = {key: provenance.pop(key, default) for key, default in _CORPUS_DEFAULTS.items()}
    scales: dict[str, float | None] = {}
    if sidecar.scale_is_set:
        scales["injection_scale"] = _plain(sidecar.injection_scale)
    if sidecar.mse_scale is not None or sidecar.mse_is_raw:
        scales["mse_scale"] = _plain(sidecar.mse_scale)
    elif sidecar.d_model is not None:
        scales["mse_scale"] = math.sqrt(sidecar.d_model)
    # Other tools give the name to transformers, so the revision is kept apart.
    base, revision = split_revision(sidecar.base_model) if sidecar.base_model else (None, None)
    ours = _recorded(
        format_version=FORMAT_VERSION,
        mode=sidecar.mode,
        inject_layer=sidecar.inject_layer,
        fve_baseline=_plain(sidecar.fve_baseline),
        base_revision=revision,
        special_tokens=sidecar.special_tokens,
        thinking=sidecar.thinking,
        shows_whitespace=sidecar.shows_whitespace,
    )
    blocks = (
        {"layers": [*sidecar.layers]} if sidecar.layers else {"layer_index": sidecar.extract_layer}
    )
    origin = {"base_model": base, **blocks}

    document = _recorded(
        kind=f"nla_{kind}", schema_version=_SCHEMA_VERSIONS[kind], role=sidecar.role
    )
    if kind == "dataset":
        ours |= scales
        document |= {
            "dataset_id": name,
            "stage": sidecar.stage,
            "row_count": sidecar.row_count,
            "extraction": {"d_model": sidecar.d_model, **origin, **corpus},
        }
    else:
        if "dataset_id" in provenance:  # the data's history is not the model's
            provenance = {"trained_on": [provenance["dataset_id"]]}
        document |= _recorded(stage=sidecar.stage, base_checkpoint=base)
        document |= {"d_model": sidecar.d_model, "extraction": _recorded(**origin) | scales}
        if sidecar.role == "ar":
            document["critic"] = {"extraction_layer_index": sidecar.deepest_layer}

    marker, suffix = sidecar.marker, sidecar.critic_suffix_ids
    ids = (marker.token_id, marker.left_id, marker.right_id) if marker else (None,) * 3
    document["tokens"] = {
        "injection_char": sidecar.injection_char,
        **dict(zip(_MARKER_KEYS, ids, strict=True)),
        "critic_suffix_ids": None if suffix is None else list(suffix),
    }
    document["prompt_templates"] = _recorded(actor=sidecar.av_template, critic=sidecar.ar_template)
    return document | provenance | {OURS: ours}


def _recorded(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _plain(number: float | None) -> float | None:
    # The safe dumper refuses NumPy's and torch's scalars.
    return None if number is None else float(number)


def _section(document: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = document.get(name) or {}
    if not isinstance(section, Mapping):
        raise InputError(f"{name} must hold indented `key: value` lines, not {section!r}.")
    return section


def _agreed(document: Mapping[str, Any], parse: Callable[[Any], Any], keys: tuple[str, ...]) -> Any:
    """Return the one value that `keys`, the spellings of a setting, hold; None if none does."""
    found = {}
    for key in keys:
        section, _, name = key.rpartition(".")
        value = (_section(document, section) if section else document).get(name)
        if value is not None and value != "":
            try:
                found[key] = parse(value)
            except InputError as error:
                raise InputError(f"{key}: {error}") from None
    values = list(found.values())
    if any(value != values[0] for value in values):
        claims = " but ".join(f"{key} is {value!r}" for key, value in found.items())
        raise InputError(f"{claims}. They name one setting: keep the right one.")
    return values[0] if values else None


def _number(value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise InputError(f"{value!r} is not a number.") from None


def _whole(value: Any) -> int:
    number = _number(value)
    if number < 0 or not number.is_integer():
        raise InputError(f"{value!r} is not a whole number of 0 or more.")
    return int(number)


def _positive(value: Any) -> int:
    if not (number := _whole(value)):
        raise InputError("it cannot be 0.")
    return number


def _ids(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list):
        raise InputError(f"{value!r} is not a list of token ids.")
    return tuple(map(_whole, value))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{value!r} is not text. Put it in quotes.")
    return value


def _yes_or_no(value: Any) -> bool:
    return _one_of({"true": "yes", "false": "no"})(value) == "yes"


def _one_of(choices: Mapping[str, str]) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise InputError(f"{value!r} is not one of {', '.join(choices)}.")
        return choices[word]

    return parse
