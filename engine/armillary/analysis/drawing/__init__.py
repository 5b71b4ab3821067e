"""From rows to pixels, and from pixels to colours."""
