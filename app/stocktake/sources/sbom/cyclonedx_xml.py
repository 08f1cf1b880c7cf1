"""CycloneDX in XML."""

import io
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from stocktake.errors import InputError
from stocktake.sources.sbom.cyclonedx import Bom, Component, Metadata, Property, Supplier, interpret
from stocktake.sources.sbom.document import Document

_NAMESPACE = "{http://cyclonedx.org/schema/bom/"


def recognises(head: str) -> bool:
    """Look at the root element. Entities can only be declared before it, so none gets past here."""
    try:
        _, root = next(iterparse(io.StringIO(head), events=("start",), forbid_dtd=True))
    except DefusedXmlException:
        raise InputError("has a DOCTYPE, which CycloneDX does not use; entities are never expanded") from None
    except ParseError as error:
        raise _malformed(error) from None
    return bool(root.tag.startswith(_NAMESPACE) and root.tag.endswith("}bom"))


def read(text: str) -> Document:
    """Read a document whose head `recognises` has passed."""
    try:
        root = ElementTree.fromstring(text)  # The C parser: defusedxml's is several times slower.
        namespace = root.tag.removesuffix("bom")
        described = root.find(f"{namespace}metadata/{namespace}component")
        metadata = Metadata(
            root.findtext(f"{namespace}metadata/{namespace}timestamp"),
            None if described is None else _component(described, namespace),
        )
        return interpret(Bom(namespace[len(_NAMESPACE) : -1], metadata, _components(root, namespace)))
    except ParseError as error:
        raise _malformed(error) from None
    except RecursionError:
        raise InputError("is nested too deeply") from None


def _components(parent: Element, namespace: str) -> list[Component]:
    return [
        _component(element, namespace)
        for listed in parent.findall(f"{namespace}components")
        for element in listed.findall(f"{namespace}component")
    ]


def _component(element: Element, namespace: str) -> Component:
    text = element.findtext
    supplier = element.find(f"{namespace}supplier")
    properties = element.find(f"{namespace}properties")
    return Component(
        element.get("type"),
        text(f"{namespace}group"),
        text(f"{namespace}name"),
        text(f"{namespace}version"),
        text(f"{namespace}purl"),
        text(f"{namespace}publisher"),
        None if supplier is None else Supplier(supplier.findtext(f"{namespace}name")),
        None
        if properties is None
        else [Property(entry.get("name"), entry.text or "") for entry in properties],
        _components(element, namespace),
    )


def _malformed(error: ParseError) -> InputError:
    return InputError(f"is not well-formed XML: {error}")
