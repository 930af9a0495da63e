"""Reports of the releases whose pages had no seal."""


def is_unsealed_report(page: bytes) -> bool:
    """Such a page is known by its brand and its ending, and links to no page of examples."""
    has_brand = b'<p class="brand">conceptry report</p>' in page and b"<footer>Made by conceptry" in page
    ends_as_written = page.rstrip().endswith(b"</script>\n</body>\n</html>")
    return has_brand and ends_as_written and b"examples.html" not in page
