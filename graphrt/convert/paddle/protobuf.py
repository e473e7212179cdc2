"""Protobuf message classes from a short description, so that a format's own package is not needed to read it."""

from collections.abc import Mapping
from typing import Any

from graphrt.extras import require


def message_classes(package: str, messages: Mapping[str, str]) -> dict[str, Any]:
    """A class for each message, which lists "number type name" for each field. A * marks a repeated one."""
    descriptors = require("google.protobuf.descriptor_pb2", extra="convert")
    file = descriptors.FileDescriptorProto(name=f"{package}.proto", package=package)
    file.syntax, file.edition = "editions", descriptors.EDITION_2023  # As proto2, but a string must be UTF-8.
    file.options.features.repeated_field_encoding = descriptors.FeatureSet.EXPANDED
    for message, fields in messages.items():
        described = file.message_type.add(name=message)
        for number, type_, name in map(str.split, fields.split(",")):
            field = described.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if type_.startswith("*") else field.LABEL_OPTIONAL
            type_ = type_.lstrip("*")
            if type_ in messages:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{package}.{type_}"
            else:
                field.type = getattr(field, f"TYPE_{type_.upper()}")
    classes = require("google.protobuf.message_factory", extra="convert").GetMessages([file])
    return {message: classes[f"{package}.{message}"] for message in messages}
