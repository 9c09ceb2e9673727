"""Labels of whole images, which labelling tools keep beside the shapes."""

from support.readers.listing import Entry, Listing, Reading


def drawn_or_tagged(
    format: str, found: list[tuple[Entry, list[str]]], listing: Listing
) -> Reading | None:
    """A labelling tool's images, each with its tags. The tags count if nothing was drawn."""
    entries, tagged = [entry for entry, _ in found], [entry.image for entry, tags in found if tags]
    if any(entry.boxes for entry in entries):
        listing.warn("images whose tags are not used, since shapes are drawn", tagged)
        return Reading(format, "detection", entries)
    if not tagged:
        return None
    for entry, tags in found:
        entry.labels = sorted(set(tags))
    return Reading(format, "classification", without_unlabelled(entries, listing))


def without_unlabelled(entries: list[Entry], listing: Listing) -> list[Entry]:
    """No label means no finding only where an image can have several."""
    empty = [entry.image for entry in entries if not entry.labels]
    if any(len(entry.labels) > 1 for entry in entries):
        listing.warn("images with an empty label, taken to have no finding", empty)
        return entries
    listing.warn("rows with no label, left out", empty)
    return [entry for entry in entries if entry.labels]
