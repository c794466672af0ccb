import pkgutil
from dataclasses import dataclass, fields

import pytest

from hexsym.features.extractor import EXTRACTORS
from hexsym.runtime.serialization import STORED_KEYS, from_record, stored_keys, to_record


@stored_keys(bandwidth="reach", cache=None)
@dataclass
class Kernel:
    bandwidth: float = 1.0
    cache: object = None


@stored_keys(kernels="parts")
@dataclass
class KernelSet:
    kernels: dict


def test_records_use_stored_keys_instead_of_field_names():
    assert to_record(KernelSet({"a": Kernel(2.0, "cached")})) == {"parts": {"a": {"reach": 2.0}}}
    assert from_record(Kernel, {"reach": 2.0}) == Kernel(2.0)


def test_undeclared_key_is_rejected():
    with pytest.raises(KeyError, match="bandwidth"):
        from_record(Kernel, {"bandwidth": 2.0})


def test_field_renamed_without_its_key_is_rejected():
    with pytest.raises(TypeError, match=r"\['bandwidth', 'radius'\]"):
        stored_keys(radius="reach", cache=None)(Kernel)


@pytest.mark.parametrize("class_path", EXTRACTORS.values())
def test_built_in_extractors_declare_stored_keys(class_path):
    extractor_class = pkgutil.resolve_name(class_path)
    assert not fields(extractor_class) or extractor_class in STORED_KEYS
