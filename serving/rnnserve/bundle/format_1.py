"""What a manifest could say in format 1. Releases that read only that format refuse or misread
anything else, so anything else makes a bundle format 2. These lists never change.
"""

from typing import Any

import msgspec
from msgspec import Struct

from rnnserve.bundle.manifest import Manifest

_FIELDS = {
    "Manifest": "format_version written_by toolkit precision model source target decoding "
    "capacity probes files",
    "Model": "summary score source_vocabulary target_vocabulary key_size value_size state_sizes "
    "parameters",
    "Tokenizer": "kind unknown prefix suffix lowercase moses settings",
    "Decoding": "rule start end banned beam length_penalty alpha length_offset min_length "
    "max_length length_ratio length_extra",
    "Capacity": "source_length slots rows beam",
    "Probe": "source target log_probabilities",
    "File": "size sha256",
}
# The values of a field that is a choice, and the keys of one that is a dictionary.
_WORDS = {
    "precision": "fp32 int8",
    "score": "additive dot general",
    "kind": "sentencepiece bpe opennmt words characters none",
    "rule": "opennmt opennmt-1 opennmt-2.3 joeynmt joeynmt1.3 joeynmt1.5 marian",
    "length_penalty": "average wu",
    "files": "encoder.onnx decoder_step.onnx weights.bin shortlist.bin source.vocabulary.json "
    "target.vocabulary.json source.subwords target.subwords",
    "settings": "split protected hidden empty normalize language moses_escape moses_dashes "
    "moses_detokenize restrict allowed separator resplit space strip subword mode lang joiner "
    "joiner_annotate joiner_new spacer_annotate spacer_new case_markup soft_case_regions "
    "no_substitution with_separators allow_isolated_marks preserve_placeholders "
    "preserve_segmented_tokens segment_case segment_numbers segment_alphabet_change "
    "support_prior_joiners segment_alphabet",
}


def plain_fields(value: Any) -> Any:
    """For JSON. A field that is newer than format 1 is left out while it holds its default, so
    a bundle has the same checksum in every release.
    """
    if isinstance(value, Struct):
        return {name: plain_fields(part) for name, part in _said(value).items()}
    if isinstance(value, dict):
        return {key: plain_fields(value[key]) for key in sorted(value)}
    return list(map(plain_fields, value)) if isinstance(value, list | tuple) else value


def fits_format_1(manifest: Manifest) -> bool:
    return _is_old(manifest) and not manifest.target.prefix  # which format 1 has, but ignores


def _is_old(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_old, value))
    if not isinstance(value, Struct):
        return True
    for name, part in _said(value).items():
        if name not in _old_fields(value) or not _is_old(part):
            return False
        if name in _WORDS:
            words = {part} if isinstance(part, str) else set(part)
            if not words <= set(_WORDS[name].split()):
                return False
    return True


def _old_fields(record: Struct) -> list[str]:
    return _FIELDS.get(type(record).__name__, "").split()


def _said(record: Struct) -> dict[str, Any]:
    old, said = _old_fields(record), {}
    for field in msgspec.structs.fields(record):
        value, factory = getattr(record, field.name), field.default_factory
        default = field.default if factory is msgspec.NODEFAULT else factory()
        if field.name in old or value != default:
            said[field.name] = value
    return said
