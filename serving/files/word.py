"""Word (.docx) text extraction, with tracked changes accepted."""

from pathlib import Path
from typing import Any

import docx
from docx.oxml import parse_xml

from serving.files.binary import check_office_archive

_TAG_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_SKIPPED_TAGS = ("del", "moveFrom", "Fallback", "pPr", "rPr", "rt")  # deletions, duplicates and formatting


def read_word(file: Path) -> str:
    """Extract text from the XML of `file`, because python-docx omits insertions, text boxes and form fields."""
    check_office_archive(file)
    document = docx.Document(str(file))

    def read_parts(*kinds: str) -> list[str]:
        links = (link for link in document.part.rels.values() if link.reltype.rpartition("/")[2] in kinds)
        return list(dict.fromkeys(_extract_text(parse_xml(link.target_part.blob)) for link in links))

    body = _extract_text(document.element)
    return "\n".join([*read_parts("header"), body, *read_parts("footnotes", "endnotes"), *read_parts("footer")])


def _extract_text(element: Any) -> str:
    name = str(element.tag).rpartition("}")[2]
    if name in _SKIPPED_TAGS:
        return ""
    if name == "t":
        return element.text or ""
    inner = "".join(map(_extract_text, element))
    match name:
        case "p":
            return f"{inner}\n"
        case "tc":
            return " ".join(inner.split()) + "\t"
        case "tr":
            return inner.rstrip("\t") + "\n"
        case "tbl" | "txbxContent":
            return f"\n{inner}\n"
    return _TAG_CHARACTERS.get(name, inner)
